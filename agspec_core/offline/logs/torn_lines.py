"""Reads JSON Lines of which some are broken, as when a writer was killed and another went on."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from agspec_proto.files.text import FileError


class Salvaged(NamedTuple):
    values: list[tuple[int, Any]]
    """Each whole line gives its number and its value."""
    errors: list[FileError]


def salvage(path: Path, data: bytes) -> Salvaged | None:
    """Returns the whole lines, and an error for each other line.

    Returns None if torn lines are not the file's trouble: no line or most lines are broken, or it is not UTF-8.
    """
    values = []
    errors = []
    for number, line in enumerate(data.decode("utf-8-sig", "surrogateescape").split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
            line.encode()
        except UnicodeEncodeError:
            return None
        except (ValueError, RecursionError):
            value = None
        if isinstance(value, dict | list):
            values.append((number, value))
        else:
            errors.append(FileError(path, "this line is no whole JSON record; the other lines are read", number))
    return Salvaged(values, errors) if errors and len(errors) <= len(values) else None
