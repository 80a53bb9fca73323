"""`agspec doctor`."""

import contextlib
import json
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, cast

import httpx
import typer
from google.protobuf import json_format
from prometheus_client.parser import text_string_to_metric_families

from agspec_adapters.client.channel import TextLostError
from agspec_adapters.client.grpc_channel import GrpcChannel
from agspec_adapters.client.http_channel import HttpChannel
from agspec_adapters.client.sender import open_channel
from agspec_adapters.failures import describe as describe_error
from agspec_adapters.vllm.metrics import FAILURES
from agspec_adapters.vllm.settings import UnsupportedSetupError
from agspec_adapters.vllm.setup.flags import MIDDLEWARE
from agspec_adapters.vllm.versions import check_version, installed_version, is_newer, newer_warning
from agspec_cli.terminal import printable
from agspec_proto.endpoints import Address, ModelServer, metadata
from agspec_proto.lineage.joining import GROUP_ADVICE
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import SettingError
from agspec_proto.setups import describe
from agspec_proto.tags import ROLE_HEADER, SECRET_HEADER, Tags, session_id
from agspec_proto.v1 import engine_pb2 as pb
from agspec_proto.v1 import sessions_pb2

Finding = tuple[Literal["ok", "note", "problem"], str]

_STRAY_EVENTS, _STRAY_S = 3, 5.0
_PROBE_WAIT_S = 2.0
_CALL_S = 5.0
_ROUTER_FIX = "have the router hash X-Session-ID"


def examine(settings: Settings, server: ModelServer | None) -> int:
    """Prints each finding, and returns how many are problems."""
    problems = 0
    for level, text in _findings(settings, _Server(server) if server else None):
        problems += level == "problem"
        typer.echo(printable(f"{level:8}{text}"))
    return problems


class _Server:
    def __init__(self, address: ModelServer) -> None:
        self.address = address

    def call(self, route: str, body: dict[str, Any] | None = None, headers: dict[str, str] | None = None) -> Any:
        """OSError or ValueError: it failed."""
        return json.loads(self.read(route, body, headers))

    def read(self, route: str, body: dict[str, Any] | None = None, headers: dict[str, str] | None = None) -> str:
        url, headers = self.address.root + route, metadata(self.address) | (headers or {})
        try:
            response = httpx.request("POST" if body else "GET", url, json=body, headers=headers, timeout=60)
        except httpx.HTTPError as error:
            raise ConnectionError(type(error).__name__) from None
        if not response.is_success:
            raise ConnectionError(f"HTTP {response.status_code} {response.reason_phrase}")
        return response.text


def _findings(settings: Settings, server: _Server | None) -> Iterator[Finding]:
    yield _check_vllm(server, settings)
    if server:
        yield from _check_plugin(server)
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
        yield from _check_tags(server, address)
    else:
        yield "note", "pass --url to check that tags get through"


def _addresses(settings: Settings, server: _Server | None) -> Iterator[Address]:
    """The socket comes first, as it tells the most, and a server's own settings may name the `tcp` that it serves."""
    yield settings.socket
    if settings.tcp:
        yield settings.client_address()
    if server:
        yield server.address


def _status(address: Address, settings: Settings) -> pb.GetStatusResponse | None:
    if isinstance(address, ModelServer):
        with contextlib.closing(HttpChannel(address, "")) as through_http:
            answer = through_http.post("GetStatus", {}, _CALL_S)
        return json_format.ParseDict(answer, pb.GetStatusResponse(), ignore_unknown_fields=True)
    if isinstance(address, Path):
        service = pb.DESCRIPTOR.services_by_name["EngineService"]
        with contextlib.closing(GrpcChannel(settings.engine_address, "", service)) as channel:
            return cast(pb.GetStatusResponse, channel.call("GetStatus", pb.GetStatusRequest(), _CALL_S))
    with contextlib.closing(GrpcChannel(address, "")) as channel, contextlib.suppress(TextLostError):
        channel.call("GetSession", sessions_pb2.GetSessionRequest(), _CALL_S)
    return None


def _check_vllm(server: _Server | None, settings: Settings) -> Finding:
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


def _check_plugin(server: _Server) -> Iterator[Finding]:
    """A count says nothing of when, so it is only a note."""
    with contextlib.suppress(OSError, ValueError):
        for family in text_string_to_metric_families(server.read("/metrics")):
            for each in family.samples if family.name == FAILURES else ():
                yield "note", f"the plugin has counted {each.value:g} of: {each.labels['reason']}; see vLLM's log"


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


def _check_tags(server: _Server, address: Address) -> Iterator[Finding]:
    """As an agent would: a session is opened at `address`, and a request with its tags goes to the model."""

    def arrives(body: Callable[[str], dict[str, Any]], header: Callable[[str], dict[str, str]]) -> bool:
        secret = secrets.token_hex(16)
        request = {"model": model, "prompt": "ok", "max_tokens": 1, "temperature": 0} | body(secret)
        with contextlib.closing(open_channel(address, session_id(secret))) as channel:
            channel.call("OpenSession", sessions_pb2.OpenSessionRequest(secret=secret), _CALL_S)
            try:
                server.call("/v1/completions", request, {"X-Session-ID": session_id(secret)} | header(secret))
                deadline = time.monotonic() + _PROBE_WAIT_S
                while not channel.call("GetSession", sessions_pb2.GetSessionRequest(secret=secret), _CALL_S).requests:
                    if time.monotonic() > deadline:
                        return False
                    time.sleep(0.1)
                return True
            finally:
                channel.call("CloseSession", sessions_pb2.CloseSessionRequest(secret=secret), _CALL_S)

    try:
        model = server.call("/v1/models")["data"][0]["id"]
        in_body = arrives(lambda secret: {"vllm_xargs": Tags(secret, "doctor").as_arguments()}, lambda _: {})
        in_header = arrives(lambda _: {}, lambda secret: {SECRET_HEADER: secret, ROLE_HEADER: "doctor"})
    except TextLostError:
        yield "problem", f"one session's calls reach several replicas; {_ROUTER_FIX}"
        return
    except (OSError, ValueError, LookupError, TypeError) as error:
        yield "problem", f"{server.address} did not serve a request ({error}); check --url and --api-key"
        return
    if not (in_body or in_header):
        fix = "check the URL and AGSPEC_SOCKET" if isinstance(address, Path) else _ROUTER_FIX
        lost = f"tagged requests to {server.address} do not reach this sidecar's engine"
        yield "problem", f"{lost}; {fix}, and let `vllm_xargs` through any gateway"
        return
    yield (
        ("ok", "tags in the body get through")
        if in_body
        else ("problem", "a gateway drops the tags; let the body's `vllm_xargs` through")
    )
    yield (
        ("ok", "headers get through, so clients without an adapter are recognised")
        if in_header
        else (
            "problem",
            f"headers name no session; pass vLLM `--middleware {MIDDLEWARE}`, and let a gateway forward them",
        )
    )
