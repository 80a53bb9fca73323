"""Provides what the stored formats share: atomic writes, and a name and version at the top."""

import contextlib
import glob
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from agspec_proto.files.json_data import json_values
from agspec_proto.files.text import FileError, read_text


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Yields a file that replaces `path` whole or not at all. Readers of the old file are undisturbed."""
    temporary = path.parent / f".{path.name}.{secrets.token_hex(4)}.tmp"
    try:
        with open(temporary, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise FileError(path, f"cannot be written: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def prepare(path: Path) -> None:
    """Makes `path` ready for saving later, or raises FileError. No other process may save there."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A process that was killed inside `replacing` leaves its temporary file.
        for unfinished in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.tmp"):
            unfinished.unlink()
    except OSError as error:
        raise FileError(path, f"cannot be written: {error.strerror}") from error
    if not os.access(path.parent, os.W_OK):
        raise FileError(path, "cannot be written: its folder is read-only")


def write_document(path: Path, kind: str, version: int, body: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format": f"agspec-{kind}", "version": version, **body}, indent=1).encode() + b"\n")


def read_document(path: Path, kind: str, version: int) -> dict[str, Any]:
    values = [value for _, value in json_values(path, read_text(path))]
    document = values[0] if len(values) == 1 else None
    if not isinstance(document, dict) or document.get("format") != f"agspec-{kind}":
        raise FileError(path, f"not an AgSpec {kind} file")
    check_version(path, kind, document.get("version"), version)
    return document


def check_version(path: Path, kind: str, found: object, known: int) -> None:
    """Raises FileError for an unknown version. Earlier versions pass, for the caller to upgrade."""
    if found not in range(1, known + 1):
        advice = "upgrade AgSpec" if isinstance(found, int) and found > known else "the file is damaged"
        raise FileError(path, f"{kind} format version {found!r}, but this release reads version {known}; {advice}")
