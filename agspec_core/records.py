"""Reads a file's text and JSON, and says exactly what is wrong when it cannot."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from agspec_proto import files

T = TypeVar("T")

_JSON_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a whole number",
    float: "a decimal number",
    bool: "true or false",
}
MAX_UNPACKED_BYTES = 512 << 20
TOO_LARGE = f"unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB; split it into smaller files"
_SPACE = re.compile(r"\s*")


class FileError(ValueError):
    """A file that cannot be used. Its message has the file, the line if there is one, and the cause."""

    def __init__(self, path: Path, cause: object, line: int | None = None) -> None:
        super().__init__(f"{path}{f':{line}' if line else ''}: {cause}")


class ShapeError(ValueError):
    """Valid JSON that is not what its format requires."""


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
    text, is_unicode = files.decode(data)
    if not is_unicode:
        raise FileError(path, files.NOT_UNICODE)
    return text.replace("\r", "\n")


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its first line: one for a JSON file, many for JSON Lines."""
    decoder = json.JSONDecoder()
    line, counted, position = 1, 0, 0
    while (position := _skip_space(text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise FileError(path, f"invalid JSON at column {error.colno}: {error.msg}", error.lineno) from error
        except ValueError as error:
            raise FileError(path, "a number in the JSON has too many digits", line) from error
        except RecursionError as error:
            raise FileError(path, "the JSON is nested too deeply", line) from error
        yield line, value


def field(entry: Any, key: str, kind: type[T], default: T | None = None) -> T:
    """`record[key]`, checked. Null counts as absent, which is an error unless there is a default."""
    if not isinstance(entry, dict):
        raise ShapeError(f"expected an object with {key!r}, but found {_json_name(entry)}")
    value = entry.get(key)
    if value is None:
        if default is None:
            raise ShapeError(f"{key!r} is missing")
        return default
    if not isinstance(value, kind):
        raise ShapeError(f"{key!r} must be {_JSON_NAMES[kind]}, not {_json_name(value)}")
    return value


def _json_name(value: object) -> str:
    return "null" if value is None else _JSON_NAMES[type(value)]


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position
