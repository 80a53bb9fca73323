"""Log set-up. Log events and counts, never text, tokens or secrets."""

import sys

import structlog


def configure() -> None:
    """Readable lines on a terminal, and JSON lines elsewhere."""
    # Rich tracebacks would print local variables, which hold sessions' text.
    console = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            console if sys.stderr.isatty() else structlog.processors.JSONRenderer(),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
