"""Sets up the logs, which hold events and counts but never text, tokens or the secrets that name sessions."""

import contextlib
import os
import sys
from typing import TextIO, cast

import structlog


class _Stderr:
    """Drops a line on a full disk or a closed pipe, so that the call that logged it does not fail."""

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(sys.stderr.fileno(), line.encode(errors="replace"))

    def flush(self) -> None:
        pass


def configure() -> None:
    """Makes the logs readable lines on a terminal, and JSON lines elsewhere."""
    # Rich tracebacks would print local variables, which hold sessions' text.
    console = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            console if sys.stderr.isatty() else structlog.processors.JSONRenderer(),
        ],
        logger_factory=structlog.WriteLoggerFactory(cast(TextIO, _Stderr())),
    )
