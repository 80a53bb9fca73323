"""A worker that is starting notes what it is doing, for `agspec serve` to read if it dies."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from agspec_adapters.vllm.settings import UnsupportedSetupError

STARTING_VARIABLE = "_AGSPEC_STARTING"
"""This variable names the folder for the notes."""
STEP_DOWN_VARIABLE = "_AGSPEC_STEP_DOWN_REASON"
"""This variable says why `agspec serve` has stepped down, that is, restarted vLLM with fewer of AgSpec's features."""
SINGLE_STATE = "the single GDN state"
"""AgSpec keeps one GDN state for a request, where vLLM keeps one for each drafted token. A note with these words makes
`agspec serve` go back to vLLM's way, and change nothing else.
"""
UNCHECKED = "layers that nothing has checked"
"""These words mean that neither AgSpec's tests nor its start-up check have run drafts through one of the model's kinds
of layer. `agspec serve` then gives up all of AgSpec's drafts at once.
"""


def is_supervised() -> bool:
    """Returns whether `agspec serve` would start this process again."""
    return STARTING_VARIABLE in os.environ


class StartAgainError(RuntimeError):
    """The error's message becomes the note."""


def start_again_if_possible(cause: str) -> None:
    """Raises StartAgainError, unless nothing would start this process again. Call this function inside `noted`."""
    if is_supervised():
        raise StartAgainError(cause)


@contextlib.contextmanager
def noted(doing: str) -> Iterator[None]:
    """If the process dies meanwhile, `agspec serve` finds the note and restarts vLLM with fewer features."""

    def write(text: str | None) -> None:
        if folder := os.environ.get(STARTING_VARIABLE):
            note = Path(folder, str(os.getpid()))
            with contextlib.suppress(OSError):  # A worker on another machine has no such folder.
                if text:
                    note.write_text(text, encoding="utf-8")
                else:
                    note.unlink()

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
