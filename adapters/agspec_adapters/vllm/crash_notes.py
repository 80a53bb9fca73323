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
UNCHECKED = "layers that nothing has checked"
"""A note that names it has `agspec serve` give up retrieval at once."""


def is_supervised() -> bool:
    """Whether `agspec serve` would start this process again."""
    return STARTING_VARIABLE in os.environ


class StartAgainError(RuntimeError):
    """Its message becomes the note."""


def start_again_if_possible(cause: str) -> None:
    """Call it inside `noted`. It returns only if nothing would start this process again."""
    if is_supervised():
        raise StartAgainError(cause)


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
    except StartAgainError as error:
        write(str(error))
        raise
    except Exception as error:
        write(f"{type(error).__name__} while {doing}: {' '.join(str(error).split())[:200]}")
        raise
    write(None)
