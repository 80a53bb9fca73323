"""Reads JSON Lines of which some are broken, as when a writer was killed and another went on."""

import json
from pathlib import Path
from typing import Any

from agspec_proto.files.text import FileError


def salvage(path: Path, data: bytes) -> tuple[list[tuple[int, Any]], list[FileError]] | None:
    """Returns the whole lines' numbers and values, and an error for each other line.

    None: the file's trouble is another, since most of its lines are broken or it is in another encoding.
    """
    values, errors = [], []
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
    return (values, errors) if errors and len(errors) <= len(values) else None
