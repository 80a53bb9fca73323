"""Holds the limits on a sidecar's memory, sessions and open files."""

import contextlib
import resource
from dataclasses import dataclass

from agspec_proto.settings import Settings


@dataclass(frozen=True)
class Limits:
    file_chars: int
    session_bytes: int
    memory_bytes: int
    sessions: int
    idle_s: float

    @classmethod
    def of(cls, settings: Settings) -> "Limits":
        return cls(
            settings.max_file_size,
            settings.max_session_memory,
            settings.memory_bytes,
            settings.max_sessions,
            settings.idle_seconds,
        )


class LimitError(Exception):
    pass


def raise_open_file_limit() -> None:
    """Each connected adapter takes a file descriptor, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # The kernel's own ceiling may be lower.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
