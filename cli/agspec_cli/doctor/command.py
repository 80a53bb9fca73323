"""Checks a set-up from vLLM to the sidecar, and prints what it finds."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from prometheus_client.parser import text_string_to_metric_families

from agspec_adapters.client.channel import TextLostError
from agspec_adapters.client.grpc_channel import GrpcChannel
from agspec_adapters.failures import describe as describe_error
from agspec_adapters.vllm.metrics import FAILURES
from agspec_adapters.vllm.settings import UnsupportedSetupError
from agspec_adapters.vllm.versions import check_version, installed_version, is_newer, newer_warning
from agspec_cli.doctor.probes import Finding, Probes
from agspec_cli.server import CALL_S, Server
from agspec_cli.status import source
from agspec_cli.status.problems import problems
from agspec_cli.terminal import printable
from agspec_proto.endpoints import Address, ModelServer
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import SettingError
from agspec_proto.setups import describe, has_given_up
from agspec_proto.v1 import engine_pb2 as pb
from agspec_proto.v1 import sessions_pb2

_USES_OF_TEXT = {
    "sharesReplies": "the server shares replies: others get drafts from yours, unless you opt out or send a salt",
    "recordsConversations": "the server records conversations on its disk, unless you opt out",
    "oneTeam": "the server takes all callers for one team: whoever types your session's id gets drafts from its text",
}


def examine(settings: Settings, server: Server | None) -> int:
    """Prints each finding, and returns how many are problems."""
    count = 0
    for level, text in _findings(settings, server):
        if level == "problem":
            count += 1
        typer.echo(printable(f"{level:8}{text}"))
    return count


def _findings(settings: Settings, server: Server | None) -> Iterator[Finding]:
    server_status = None
    causes = []
    if server:
        yield from _check_url(server)
        try:
            server.model()
        except OSError as error:
            yield "problem", f"{server.address}: {error}"
            return
        try:
            server_status = server.status()
        except (OSError, ValueError) as error:
            causes.append(f"{server.address} ({describe_error(error)})")
    yield _check_vllm(server, settings)
    if server:
        yield from _check_plugin(server)
        yield from _check_privacy(server_status)
    # The Unix socket gives the fullest status, so it comes before the setting `tcp`, which a server may have too.
    addresses: list[Address] = [settings.socket]
    if settings.tcp:
        addresses.append(settings.client_address())
    if server and server_status is not None:
        addresses.append(server.address)
    for address in addresses:
        try:
            status = _status(address, settings, server_status)
            break
        except (OSError, ValueError) as error:
            causes.append(f"{address} ({describe_error(error)})")
    else:
        fix = "start one with `agspec serve`, or pass the --url of a server elsewhere"
        if server:
            fix = "check the API key, and that vLLM was started with `agspec serve`"
        yield "problem", f"no sidecar answers at {' or at '.join(causes)}; {fix}"
        return
    if settings.tcp and isinstance(address, ModelServer):
        yield "note", f"gRPC is out of reach at {causes[-1]}"
    yield "ok", f"a sidecar answers at {address}"
    yield from _check_status(status)
    if status and any(map(has_given_up, status.engine_setups)):
        yield "note", "AgSpec is not drafting, so the way of requests was not checked"
    elif server:
        yield from Probes(server, address).findings()
    else:
        yield "note", "pass --url to check that requests find their sessions"


def _check_url(server: Server) -> Iterator[Finding]:
    """Anthropic's clients add /v1 to a base URL themselves, and OpenAI's do not."""
    has_v1 = server.address.url.strip().rstrip("/").endswith("/v1")
    if server.variable.startswith("ANTHROPIC") and has_v1:
        yield "problem", f"{server.variable} must not end in /v1; set it to {server.address}"
    elif server.variable and not server.variable.startswith("ANTHROPIC") and not has_v1:
        yield "problem", f"{server.variable} lacks /v1; set it to {server.address}/v1"
    elif server.variable:
        yield "ok", f"{server.variable} names {server.address}"
    elif not has_v1:
        yield "note", f"this URL lacks /v1, which all agents but Claude Code need: give them {server.address}/v1"


def _status(address: Address, settings: Settings, server_status: Any) -> pb.GetStatusResponse | None:
    """Returns the status of the sidecar at `address`, or None if it answers over TCP, where it gives no status."""
    if isinstance(address, ModelServer):
        return source.from_json(server_status)
    if isinstance(address, Path):
        return source.from_socket(settings.engine_address)
    # The call names no session, so TextLostError, which means an unknown session, shows that a sidecar answers.
    with contextlib.closing(GrpcChannel(address, "")) as channel, contextlib.suppress(TextLostError):
        channel.call("GetSession", sessions_pb2.GetSessionRequest(), CALL_S)
    return None


def _check_status(status: pb.GetStatusResponse | None) -> Iterator[Finding]:
    if status is None:
        yield "note", "over `tcp` a sidecar says nothing of its engine"
        return
    if status.engines and status.has_tokenizer and not status.engine_refusal:
        setups = dict.fromkeys(map(describe, status.engine_setups))  # Data-parallel engines are all alike.
        yield "ok", "; ".join(["an engine is connected, and the tokenizers agree", *setups])
    for problem in problems(status):
        yield "problem", problem


def _check_vllm(server: Server | None, settings: Settings) -> Finding:
    try:
        version = server.call("/version")["version"] if server else installed_version()
    except (OSError, ValueError, KeyError, TypeError):
        reason = "the server does not say" if server else "it is not installed here"
        return "note", f"vLLM's version is unknown: {reason}"
    try:
        check_version(version, settings)
    except (UnsupportedSetupError, SettingError) as error:
        return "problem", str(error)
    return ("note", newer_warning(version)) if is_newer(version) else ("ok", f"vLLM {version} is supported")


def _check_plugin(server: Server) -> Iterator[Finding]:
    """Yields the plugin's failure counts as mere notes, since a count does not say when the failures happened."""
    with contextlib.suppress(OSError, ValueError):
        for family in text_string_to_metric_families(server.read("/metrics")):
            for each in family.samples if family.name == FAILURES else ():
                yield "note", f"the plugin has counted {each.value:g} of: {each.labels['reason']}; see vLLM's log"


def _check_privacy(server_status: Any) -> Iterator[Finding]:
    """Tells a caller what the server does with their text beyond their own session."""
    try:
        uses = [warning for key, warning in _USES_OF_TEXT.items() if server_status[key]]
    except (LookupError, TypeError):
        yield "note", "the server does not say whether it shares replies or records conversations"
        return
    for use in uses:
        yield "note", use
    if not uses:
        yield "ok", "the server does not share replies or record conversations"
