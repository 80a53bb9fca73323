"""Presents a whole status, as JSON and for `--verbose`."""

from typing import Any

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from agspec_proto.setups import describe, shown_fields
from agspec_proto.v1 import engine_pb2 as pb

_SHOWN_SESSIONS = 10
_IN_SUMMARY = ("tokens_per_step", "speedup", "recent_speedup")
_LABELS = {
    "shared_bytes": "shared memory",
    "index_bytes": "index memory",
    "resident_bytes": "process memory",
    "memory_limit_bytes": "memory limit",
    "token_price": "time to verify a drafted token, in steps",
    "untagged_requests": "requests without a session",
    "decode_seconds": "engine time measured, in seconds",
    "estimated_saved_seconds": "time saved, in seconds",
}


def as_json(status: pb.GetStatusResponse) -> dict[str, Any]:
    """Returns every field of the status. The three maps count events by their reason, such as requests whose group name
    was malformed. A session's `forms` are the spellings in which its files are indexed, such as raw and escaped.
    """
    return _fields(status) | {
        "skipped_files": dict(status.skipped_files),
        "evictions": dict(status.evictions),
        "ignored_groups": dict(status.ignored_groups),
        "speedup": _fields(status.speedup),
        "recent_speedup": _fields(status.recent_speedup),
        "engine_setups": list(map(shown_fields, status.engine_setups)),
        "tallies": [
            _fields(tally)
            | {"corpus": _name(pb.Corpus, tally.corpus), "tokens_per_step": 1 + tally.accepted_tokens / tally.steps}
            for tally in status.tallies
        ],
        "recent_sessions": [
            _fields(session) | {"forms": [_name(pb.Form, form) for form in session.forms]}
            for session in status.recent_sessions
        ],
    }


def details(status: pb.GetStatusResponse) -> list[RenderableType]:
    """Returns the `--verbose` output. It omits empty fields, such as the sessions, which `--url` never shows."""
    figures = as_json(status)
    lines = [
        f"{_LABELS.get(name) or name.replace('_', ' ')}: {_shown(name, value)}"
        for name, value in figures.items()
        if value and not isinstance(value, list) and name not in _IN_SUMMARY
    ]
    lines += [f"engine: {describe(setup)}" for setup in status.engine_setups]
    tallies = Table(Column("role", no_wrap=True), "corpus", "steps", "drafted", "accepted", "tokens/step")
    for row in figures["tallies"]:
        tallies.add_row(*(Text(_shown(*each)) for each in row.items()))
    columns = ("session_id", "requests", "events", "indexed_tokens", "index_bytes", "idle_seconds")
    sessions = Table("session", "requests", "events", "tokens", "memory", "idle s")
    for row in figures["recent_sessions"][:_SHOWN_SESSIONS]:
        sessions.add_row(*(_shown(name, row[name])[:12] for name in columns))
    return [Text("\n".join(lines)), *(table for table in (tallies, sessions) if table.row_count)]


def _fields(message: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


def _name(enum: Any, value: int) -> str:
    return str(enum.Name(value)).partition("_")[2].lower()


def _shown(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{count} {reason}" for reason, count in value.items())
    if name.endswith("_bytes"):
        return f"{value / 2**20:,.1f} MiB"
    return f"{value:.2f}" if isinstance(value, float) else str(value)
