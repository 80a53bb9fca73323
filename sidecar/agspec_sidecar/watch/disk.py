"""Reads the agent's files, but only text, and only inside the roots that the operator allowed."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from agspec_core.text.screening import reason_to_skip
from agspec_proto.files.text import decode

MAX_FILE_BYTES = 1 << 20  # Every save is read whole.


class SkippedError(Exception):
    """Its message is the reason, in one or two words."""


def read_text(path: Path, roots: Sequence[Path]) -> str:
    """With LF line ends. `roots` must be resolved. OSError: no such file."""
    if reason := reason_to_skip(str(path), ""):
        raise SkippedError(reason)
    # Such a descriptor opens nothing, and says where it really leads even if a link changes meanwhile.
    place = os.open(path, os.O_PATH)
    try:
        pinned = Path(f"/proc/self/fd/{place}")
        real = pinned.readlink()
        if not any(real.is_relative_to(root) for root in roots):
            raise SkippedError("outside roots")
        if not stat.S_ISREG(os.fstat(place).st_mode):
            raise SkippedError("binary")
        with pinned.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    finally:
        os.close(place)
    if len(data) > MAX_FILE_BYTES:
        raise SkippedError("oversized")
    text = decode(data).text
    if reason := reason_to_skip(str(real), text):
        raise SkippedError(reason)
    return text
