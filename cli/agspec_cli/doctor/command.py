"""Checks a set-up from vLLM to the sidecar, and prints what it finds."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import typer
from google.protobuf import json_format
from prometheus_client.parser import text_string_to_metric_families

from agspec_adapters.client.channel import TextLostError
from agspec_adapters.client.grpc_channel import GrpcChannel
from agspec_adapters.failures import describe as describe_error
from agspec_adapters.vllm.metrics import FAILURES
from agspec_adapters.vllm.settings import UnsupportedSetupError
from agspec_adapters.vllm.versions import check_version, installed_version, is_newer, newer_warning
from agspec_cli.doctor.probes import Finding, Probes
from agspec_cli.doctor.server import CALL_S, Server
from agspec_cli.terminal import printable
from agspec_proto.endpoints import Address, ModelServer
from agspec_proto.lineage.joining import GROUP_ADVICE
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import SettingError
from agspec_proto.setups import describe
from agspec_proto.v1 import engine_pb2 as pb
from agspec_proto.v1 import sessions_pb2

_STRAY_EVENTS, _STRAY_S = 3, 5.0
_USES_OF_TEXT = {
    "sharesReplies": "the server shares replies: others get drafts from yours, unless you opt out or send a salt",
    "recordsConversations": "the server records conversations on its disk, unless you opt out",
    "oneTeam": "the server takes all callers for one team: whoever types your session's id gets drafts from its text",
}


def examine(settings: Settings, server: ModelServer | None) -> int:
    """Prints each finding, and returns how many are problems."""
    problems = 0
    for level, text in _findings(settings, Server(server) if server else None):
        problems += level == "problem"
        typer.echo(printable(f"{level:8}{text}"))
    return problems


def _findings(settings: Settings, server: Server | None) -> Iterator[Finding]:
    yield _check_vllm(server, settings)
    if server:
        yield from _check_plugin(server)
        yield from _check_privacy(server)
    causes = []
    for address in _addresses(settings, server):
        try:
            status = _status(address, settings)
            break
        except (OSError, ValueError, json_format.ParseError) as error:
            causes.append(f"{address} ({describe_error(error)})")
    else:
        fix = "start one with `agspec serve`" + ("" if server else ", or pass the --url of a server elsewhere")
        yield "problem", f"no sidecar answers at {' or at '.join(causes)}; {fix}"
        return
    if settings.tcp and isinstance(address, ModelServer):
        yield "note", f"gRPC is out of reach at {causes[-1]}"
    yield "ok", f"a sidecar answers at {address}"
    if status is None:
        yield "note", "over `tcp` a sidecar says nothing of its engine"
    else:
        yield from _check_engine(status)
        yield from _check_sessions(status)
    if status and any(setup.stepped_down and not setup.width for setup in status.engine_setups):
        yield "note", "without retrieval, tags are of no use and were not checked"
    elif server:
        yield from Probes(server, address).findings()
    else:
        yield "note", "pass --url to check that tags get through"


def _addresses(settings: Settings, server: Server | None) -> Iterator[Address]:
    """The socket comes first, as it tells the most, and a server's own settings may name the `tcp` that it serves."""
    yield settings.socket
    if settings.tcp:
        yield settings.client_address()
    if server:
        yield server.address


def _status(address: Address, settings: Settings) -> pb.GetStatusResponse | None:
    if isinstance(address, ModelServer):
        return json_format.ParseDict(Server(address).status(), pb.GetStatusResponse(), ignore_unknown_fields=True)
    if isinstance(address, Path):
        service = pb.DESCRIPTOR.services_by_name["EngineService"]
        with contextlib.closing(GrpcChannel(settings.engine_address, "", service)) as channel:
            return cast(pb.GetStatusResponse, channel.call("GetStatus", pb.GetStatusRequest(), CALL_S))
    with contextlib.closing(GrpcChannel(address, "")) as channel, contextlib.suppress(TextLostError):
        channel.call("GetSession", sessions_pb2.GetSessionRequest(), CALL_S)
    return None


def _check_vllm(server: Server | None, settings: Settings) -> Finding:
    try:
        version = server.call("/version")["version"] if server else installed_version()
    except (OSError, ValueError, KeyError, TypeError):
        return "note", "vLLM's version is unknown: " + (
            "the server does not say" if server else "it is not installed here"
        )
    try:
        check_version(version, settings)
    except (UnsupportedSetupError, SettingError) as error:
        return "problem", str(error)
    return ("note", newer_warning(version)) if is_newer(version) else ("ok", f"vLLM {version} is supported")


def _check_plugin(server: Server) -> Iterator[Finding]:
    """A count says nothing of when, so it is only a note."""
    with contextlib.suppress(OSError, ValueError):
        for family in text_string_to_metric_families(server.read("/metrics")):
            for each in family.samples if family.name == FAILURES else ():
                yield "note", f"the plugin has counted {each.value:g} of: {each.labels['reason']}; see vLLM's log"


def _check_privacy(server: Server) -> Iterator[Finding]:
    """Tells a caller what the server does with their text beyond their own session."""
    try:
        status = server.status()
        uses = [warning for key, warning in _USES_OF_TEXT.items() if status[key]]
    except (OSError, ValueError, LookupError, TypeError):
        yield "note", "the server does not say whether it shares replies or records conversations"
        return
    for use in uses:
        yield "note", use
    if not uses:
        yield "ok", "the server does not share replies or record conversations"


def _check_engine(status: pb.GetStatusResponse) -> Iterator[Finding]:
    steps_down = dict.fromkeys(filter(None, (setup.stepped_down for setup in status.engine_setups)))
    for step in steps_down:
        yield "problem", f"the engine serves correctly, but has stepped down: {step}; vLLM's log has the details"
    if status.engine_refusal:
        yield "problem", status.engine_refusal
    elif not status.engines:
        yield "problem", "no engine uses this sidecar; start vLLM with `agspec serve`, with the same AGSPEC_SOCKET"
    elif not status.has_tokenizer and not steps_down:
        yield "problem", "the engine has no tokenizer, so files wait; start the sidecar with --tokenizer"
    elif status.has_tokenizer:
        setups = dict.fromkeys(map(describe, status.engine_setups))  # Data-parallel engines are all alike.
        yield "ok", "; ".join(["an engine is connected, and the tokenizers agree", *setups])
    if not status.drafting:
        yield "problem", "drafting is switched off; run `agspec-sidecar drafting on`"
    if status.drafts_stopped:
        yield "problem", f"drafts have stopped: {status.drafts_stopped}"
    if status.corpus_error:
        yield "problem", status.corpus_error


def _check_sessions(status: pb.GetStatusResponse) -> Iterator[Finding]:
    sessions = status.recent_sessions
    if ignored := sum(status.ignored_groups.values()):
        yield "problem", f"the group of {ignored} request(s) was ignored; {GROUP_ADVICE}"
    if strays := [each for each in sessions if _is_stray(each)]:
        fix = (
            "requests arrive untagged, so let `vllm_xargs` through your gateway"
            if status.untagged_requests
            else "send its requests, with their `vllm_xargs`, and its files to the same replica"
        )
        yield "problem", f"{_named(strays)} sent files here, but this sidecar serves none of their requests; {fix}"


def _is_stray(session: pb.SessionStatus) -> bool:
    """An agent calls its model soon after it reads something."""
    is_due = session.events >= _STRAY_EVENTS or (session.events > 0 and session.idle_seconds > _STRAY_S)
    return is_due and not session.requests


def _named(sessions: list[pb.SessionStatus]) -> str:
    return f"{len(sessions)} session(s), such as {sessions[0].session_id},"
