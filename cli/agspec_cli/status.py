"""`agspec-sidecar status` and `drafting`."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import typer
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from agspec_cli.terminal import Terminal
from agspec_core.corpora.live import Corpus
from agspec_core.text.forms import Form
from agspec_proto import endpoints
from agspec_proto.errors import UserError
from agspec_proto.setups import describe, shown_fields
from agspec_proto.v1 import engine_pb2 as pb
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub

_SHOWN_SESSIONS = 10
_WATCH_PERIOD_S = 1.0
_GAIN_KEYS = ("tokens_per_step", "decode_seconds", "estimated_saved_seconds", "speedup", "recent_speedup")
_LABELS = {
    "shared_bytes": "shared memory",
    "index_bytes": "index memory",
    "resident_bytes": "process memory",
    "memory_limit_bytes": "memory limit",
}


class NoSidecarError(UserError):
    pass


@contextlib.contextmanager
def engine_service(path: Path) -> Iterator[EngineServiceStub]:
    try:
        with endpoints.connect(path) as channel:
            yield EngineServiceStub(channel)
    except (OSError, grpc.RpcError):
        raise NoSidecarError(
            f"no sidecar answers at {path}; start one with `agspec serve` or `agspec-sidecar run`"
        ) from None


def read_status(path: Path) -> pb.GetStatusResponse:
    with engine_service(path) as stub:
        return stub.GetStatus(pb.GetStatusRequest(), timeout=5)


def show(path: Path, *, as_json: bool, watch: bool) -> None:
    console = Terminal()

    def read() -> dict[str, Any]:
        try:
            return _plain(read_status(path))
        except NoSidecarError as error:
            if not watch:
                raise
            return {"error": str(error)}

    in_place = watch and console.is_terminal and not as_json
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(console=console) if in_place else contextlib.nullcontext() as live,
    ):
        while True:
            if as_json:
                typer.echo(json.dumps(read()))
            else:
                (live.update if live else console.print)(_view(read()))
            if not watch:
                return
            time.sleep(_WATCH_PERIOD_S)


def set_drafting(path: Path, drafting: bool) -> None:
    with engine_service(path) as stub:
        stub.SetDrafting(pb.SetDraftingRequest(drafting=drafting), timeout=5)


def _fields(message: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


def _plain(reply: pb.GetStatusResponse) -> dict[str, Any]:
    return _fields(reply) | {
        "skipped_files": dict(reply.skipped_files),
        "evictions": dict(reply.evictions),
        "ignored_groups": dict(reply.ignored_groups),
        "speedup": _fields(reply.speedup),
        "recent_speedup": _fields(reply.recent_speedup),
        "engine_setups": list(map(shown_fields, reply.engine_setups)),
        "tallies": [
            _fields(tally)
            | {"corpus": Corpus(tally.corpus).name.lower(), "tokens_per_step": 1 + tally.accepted_tokens / tally.steps}
            for tally in reply.tallies
        ],
        "recent_sessions": [
            _fields(session) | {"forms": [Form(form).name.lower() for form in session.forms]}
            for session in reply.recent_sessions
        ],
    }


def _view(figures: dict[str, Any]) -> Group:
    lines = _gain(figures) + [
        f"{_LABELS.get(name) or name.replace('_', ' ')}: {_shown(name, value)}"
        for name, value in figures.items()
        if not isinstance(value, list) and value not in ("", {}) and name not in _GAIN_KEYS
    ]
    lines += [f"engine: {describe(pb.EngineSetup(**setup))}" for setup in figures.get("engine_setups", ())]
    tallies = Table("role", "corpus", "steps", "drafted", "accepted", "tokens/step")
    for row in figures.get("tallies", ()):
        tallies.add_row(*(Text(_shown(*each)) for each in row.items()))
    columns = ("session_id", "requests", "events", "indexed_tokens", "index_bytes", "idle_seconds")
    sessions = Table("session", "requests", "events", "tokens", "memory", "idle s")
    for row in figures.get("recent_sessions", [])[:_SHOWN_SESSIONS]:
        sessions.add_row(*(_shown(name, row[name])[:12] for name in columns))
    return Group(Text("\n".join(lines)), *(table for table in (tallies, sessions) if table.row_count))


def _gain(figures: dict[str, Any]) -> list[str]:
    if "error" in figures:
        return []
    tokens, seconds, saved, overall, recent = map(figures.__getitem__, _GAIN_KEYS)
    baseline = "your drafter alone" if any(each["drafter"] for each in figures["engine_setups"]) else "no drafts"
    lines = [
        f"tokens a step: {tokens:.2f}" if tokens else "tokens a step: no step yet",
        f"decoding speed against {baseline}: {_speedup(overall)}; in the last five minutes: {_speedup(recent)}",
    ]
    change = f"decode time {'lost' if saved < 0 else 'saved'}: {abs(saved):,.1f} s of {seconds + saved:,.1f} s"
    return lines + [change] * bool(overall["ratio"])


def _speedup(figures: dict[str, float]) -> str:
    return "{ratio:.2f}x ({low:.2f} to {high:.2f})".format(**figures) if figures["ratio"] else "not known yet"


def _shown(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{count} {reason}" for reason, count in value.items())
    if name.endswith("_bytes"):
        return f"{value / 2**20:,.1f} MiB"
    return f"{value:.2f}" if isinstance(value, float) else str(value)
