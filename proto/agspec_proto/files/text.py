"""Turns a file's bytes into text."""

import gzip
import importlib
import io
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from agspec_proto.errors import UserError

MAX_UNPACKED_BYTES = 512 << 20
TOO_LARGE = f"unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB; split it into smaller files"
_GZIP_START = b"\x1f\x8b"
_ZSTD_START = b"\x28\xb5\x2f\xfd"


class FileError(UserError, ValueError):
    """A file cannot be used. The message has the file, the line if there is one, and the cause."""

    def __init__(self, path: Path, cause: object, line: int | None = None) -> None:
        place = f"{path}:{line}" if line else f"{path}"
        super().__init__(f"{place}: {cause}")


class Decoded(NamedTuple):
    text: str
    """The text has LF in place of CRLF."""
    is_unicode: bool
    """If this flag is false, the encoding is a guess."""


def decode(data: bytes) -> Decoded:
    """Returns the text, decoded by its BOM, or else as UTF-8 if the data is valid UTF-8."""
    from bs4.dammit import UnicodeDammit  # The import is deferred, since most runs read no file.

    found = UnicodeDammit(data, user_encodings=["utf-8"])
    text = (found.unicode_markup or "").replace("\r\r\n", "\n").replace("\r\n", "\n")
    is_utf = not data or (found.original_encoding or "").startswith("utf")
    return Decoded(text, is_utf and "\0" not in text[:2])  # UTF-16 without a BOM may be valid UTF-8.


def read_text(path: Path) -> str:
    """Returns a file's text with LF line ends. The file may be compressed, and must be UTF-8 or have a BOM."""
    return text_of(path, read_unpacked(path))


def text_of(path: Path, data: bytes) -> str:
    text, is_unicode = decode(data)
    if not is_unicode:
        raise FileError(path, "not UTF-8 or UTF-16 text with a BOM; save it as UTF-8")
    return text.replace("\r", "\n")


def read_unpacked(path: Path) -> bytes:
    """Returns a file's bytes, unpacked if its first bytes are those of gzip or Zstandard."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FileError(path, error.strerror) from error
    if data.startswith(_GZIP_START):
        return _unpacked(path, "gzip", gzip.GzipFile(fileobj=io.BytesIO(data)), EOFError, OSError, zlib.error)
    if data.startswith(_ZSTD_START):
        zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        return _unpacked(path, "Zstandard", zstd.open(io.BytesIO(data)), EOFError, zstd.ZstdError)
    return data


def _unpacked(path: Path, kind: str, file: io.BufferedIOBase, *errors: type[Exception]) -> bytes:
    try:
        data = file.read(MAX_UNPACKED_BYTES + 1)
    except errors as error:
        raise FileError(path, f"damaged {kind} data: {error}") from error
    if len(data) > MAX_UNPACKED_BYTES:
        raise FileError(path, TOO_LARGE)
    return data
