"""`agspec doctor`."""

import contextlib
import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import typer
from prometheus_client.parser import text_string_to_metric_families

from agspec_adapters import Session
from agspec_adapters.vllm.metrics import FAILURES
from agspec_adapters.vllm.settings import UnsupportedSetupError
from agspec_adapters.vllm.setup.flags import MIDDLEWARE
from agspec_adapters.vllm.versions import check_version, installed_version, is_newer, newer_warning
from agspec_cli.status import NoSidecarError, read_status
from agspec_cli.terminal import printable
from agspec_proto.lineage.joining import GROUP_ADVICE
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import SettingError
from agspec_proto.setups import describe
from agspec_proto.v1 import engine_pb2 as pb

Finding = tuple[Literal["ok", "note", "problem"], str]

_STRAY_EVENTS, _STRAY_S = 3, 5.0
_PROBE_WAIT_S = 2.0


def examine(settings: Settings, url: str | None, api_key: str) -> int:
    """Prints each finding, and returns how many are problems."""
    server = _Server(url, api_key) if url else None
    problems = 0
    for level, text in _findings(settings, server):
        problems += level == "problem"
        typer.echo(printable(f"{level:8}{text}"))
    return problems


class _Server:
    def __init__(self, url: str, api_key: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    def call(self, route: str, body: dict[str, Any] | None = None, headers: dict[str, str] | None = None) -> Any:
        """OSError or ValueError: it failed."""
        return json.loads(self.read(route, body, headers))

    def read(self, route: str, body: dict[str, Any] | None = None, headers: dict[str, str] | None = None) -> str:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + route, data, self._headers | (headers or {}))
        with urllib.request.urlopen(request, timeout=60) as response:
            return str(response.read().decode())


def _findings(settings: Settings, server: _Server | None) -> Iterator[Finding]:
    socket, engine_socket = settings.socket, settings.engine_address
    yield _check_vllm(server, settings)
    if server:
        yield from _check_plugin(server)
    try:
        status = read_status(engine_socket)
        yield "ok", f"a sidecar answers at {engine_socket}"
        yield from _check_engine(status)
        yield from _check_sessions(status)
        if any(setup.stepped_down and not setup.width for setup in status.engine_setups):
            yield "note", "without retrieval, tags are of no use and were not checked"
        elif server:
            yield from _check_tags(server, socket, engine_socket)
        else:
            yield "note", "pass --url to check that tags get through"
    except NoSidecarError as error:
        yield "problem", str(error)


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


def _check_tags(server: _Server, socket: Path, engine_socket: Path) -> Iterator[Finding]:
    def arrives(session: Session, body: dict[str, Any], headers: dict[str, str]) -> bool:
        server.call(
            "/v1/completions", {"model": model, "prompt": "ok", "max_tokens": 1, "temperature": 0, **body}, headers
        )
        deadline = time.monotonic() + _PROBE_WAIT_S
        while not any(
            each.session_id == session.id and each.requests for each in read_status(engine_socket).recent_sessions
        ):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True

    before = read_status(engine_socket).requests
    try:
        model = server.call("/v1/models")["data"][0]["id"]
        with Session(socket) as first, Session(socket) as second:
            tagged = first.tag(role="doctor")
            in_body = arrives(first, tagged["extra_body"], tagged["extra_headers"])
            in_header = arrives(second, {}, {"X-AgSpec-Secret": second.secret, "X-AgSpec-Role": "doctor"})
    except (OSError, ValueError, LookupError, TypeError) as error:
        yield "problem", f"{server.url} did not serve a request ({error}); check --url and --api-key"
        return
    if read_status(engine_socket).requests == before:
        yield "problem", f"requests to {server.url} do not reach this sidecar's engine; check the URL and AGSPEC_SOCKET"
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
