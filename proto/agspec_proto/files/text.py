"""Turns a file's bytes into text."""

import gzip
import io
import zlib
from pathlib import Path
from typing import NamedTuple

from agspec_proto.errors import UserError

MAX_UNPACKED_BYTES = 512 << 20
TOO_LARGE = f"unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB; split it into smaller files"


class FileError(UserError, ValueError):
    """A file that cannot be used. Its message has the file, the line if there is one, and the cause."""

    def __init__(self, path: Path, cause: object, line: int | None = None) -> None:
        super().__init__(f"{path}{f':{line}' if line else ''}: {cause}")


class Decoded(NamedTuple):
    text: str
    """With CRLF as LF."""
    is_unicode: bool
    """False: its encoding is a guess."""


def decode(data: bytes) -> Decoded:
    """By its BOM, or else as UTF-8 if it is valid as that."""
    from bs4.dammit import UnicodeDammit  # Most runs read no file.

    found = UnicodeDammit(data, user_encodings=["utf-8"])
    text = (found.unicode_markup or "").replace("\r\r\n", "\n").replace("\r\n", "\n")
    is_utf = not data or (found.original_encoding or "").startswith("utf")
    return Decoded(text, is_utf and "\0" not in text[:2])  # UTF-16 without a BOM may be valid UTF-8.


def read_text(path: Path) -> str:
    """Plain or gzipped, in UTF-8 or as Windows saves it, with LF line ends."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_UNPACKED_BYTES + 1)
            if len(data) > MAX_UNPACKED_BYTES:
                raise FileError(path, TOO_LARGE)
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(path, getattr(error, "strerror", None) or f"damaged gzip data: {error}") from error
    text, is_unicode = decode(data)
    if not is_unicode:
        raise FileError(path, "not UTF-8 or UTF-16 text with a BOM; save it as UTF-8")
    return text.replace("\r", "\n")
