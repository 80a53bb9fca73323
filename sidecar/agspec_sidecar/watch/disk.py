"""Reads the agent's files, but only text, and only inside the roots that the operator allowed."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from agspec_proto.files.screening import reason_to_skip
from agspec_proto.files.text import decode

MAX_FILE_BYTES = 1 << 20  # The limit is low, because a file is read whole each time that it is saved.


class SkippedError(Exception):
    """A file is not to be indexed. The message gives the reason in one or two words."""


def read_text(path: Path, roots: Sequence[Path]) -> str:
    """Returns the text with LF line ends, or raises OSError if there is no such file. `roots` must be resolved."""
    if reason := reason_to_skip(str(path), ""):
        raise SkippedError(reason)
    with _pinned(path) as pinned:
        real = pinned.readlink()
        if not any(real.is_relative_to(root) for root in roots):
            raise SkippedError("outside roots")
        if not pinned.is_file():
            raise SkippedError("binary")
        with pinned.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise SkippedError("oversized")
    text = decode(data).text
    if reason := reason_to_skip(str(real), text):
        raise SkippedError(reason)
    return text


@contextlib.contextmanager
def _pinned(path: Path) -> Iterator[Path]:
    """Yields a path that leads to the same file even if a link changes meanwhile. The file itself is not opened."""
    place = os.open(path, os.O_PATH)
    try:
        yield Path(f"/proc/self/fd/{place}")
    finally:
        os.close(place)
