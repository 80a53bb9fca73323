"""A worker that is starting notes what it is doing, for `agspec serve` to read if it dies."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from agspec_adapters.vllm.settings import UnsupportedSetupError

STARTING_VARIABLE = "_AGSPEC_STARTING"
"""The folder for the notes."""
STEP_DOWN_VARIABLE = "_AGSPEC_STEP_DOWN_REASON"
"""Why `agspec serve` has stepped down."""
SINGLE_STATE = "the single GDN state"
"""A note that names it has `agspec serve` give up that, and nothing else."""


def is_supervised() -> bool:
    """Whether `agspec serve` would start this process again."""
    return STARTING_VARIABLE in os.environ


@contextlib.contextmanager
def noted(doing: str) -> Iterator[None]:
    """If the process dies meanwhile, `agspec serve` finds the note and starts it again one step down."""

    def write(text: str | None) -> None:
        if folder := os.environ.get(STARTING_VARIABLE):
            note = Path(folder, str(os.getpid()))
            with contextlib.suppress(OSError):  # A worker on another machine has no such folder.
                note.write_text(text, encoding="utf-8") if text else note.unlink()

    write(f"a crash while {doing}")
    try:
        yield
    except UnsupportedSetupError:
        write(None)  # Starting again would change nothing.
        raise
    except Exception as error:
        write(f"{type(error).__name__} while {doing}: {' '.join(str(error).split())[:200]}")
        raise
    write(None)
