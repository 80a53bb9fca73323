"""Reads a file's JSON, and says exactly what is wrong when it cannot."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from agspec_proto.files.text import FileError

T = TypeVar("T")

_JSON_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a whole number",
    float: "a decimal number",
    bool: "true or false",
}
_SPACE = re.compile(r"\s*")


class SchemaError(ValueError):
    """The JSON is valid, but is not what its format requires."""


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yields each top-level value with its first line's number: one value for a JSON file, many for JSON Lines."""
    decoder = json.JSONDecoder()
    line = 1
    counted = 0
    position = _skip_space(text, 0)
    while position < len(text):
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
        position = _skip_space(text, position)


def field(entry: Any, key: str, kind: type[T], default: T | None = None) -> T:
    """Returns `entry[key]`, which must be a `kind`. Null counts as absent, which is an error without a default."""
    if not isinstance(entry, dict):
        raise SchemaError(f"expected an object with {key!r}, but found {_json_name(entry)}")
    value = entry.get(key)
    if value is None:
        if default is None:
            raise SchemaError(f"{key!r} is missing")
        return default
    if not isinstance(value, kind):
        raise SchemaError(f"{key!r} must be {_JSON_NAMES[kind]}, not {_json_name(value)}")
    return value


def _json_name(value: object) -> str:
    return "null" if value is None else _JSON_NAMES[type(value)]


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position
