"""How much a sidecar takes on."""

from dataclasses import dataclass

from agspec_proto.endpoints import MAX_EVENT_CHARS


@dataclass(frozen=True)
class Limits:
    file_bytes: int = MAX_EVENT_CHARS
    session_bytes: int = 1 << 30
    memory_bytes: int = 16 << 30
    sessions: int = 20_000
    idle_s: float = 3600.0


class LimitError(Exception):
    pass
