"""Recovers files from what tools print. A view is a run of a file's lines, printed with line numbers or tags."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from agspec_core.text import gutters, wrappers
from agspec_core.text.shell import viewed_path

_HEADING = re.compile(
    r"`cat -n` on (?:a snippet of )?(\S+):$|^\[File: (\S+) \(|^<path>([^<\n]+)</path>|^\[\w+ for '([^'\n]+)'\]",
    re.MULTILINE,
)
_JSON_FILES = (".json", ".jsonl", ".ipynb")
_MAX_DEPTH = 12


@dataclass(frozen=True)
class File:
    path: str
    """The path is empty if the tool did not name the file."""
    text: str


@dataclass(frozen=True)
class Shown:
    files: list[File]
    """Each entry is a whole file or a part of one."""
    other: str
    """The output itself is here unless it is mostly `files`, since a model copies lines without their numbers."""


def shown_in(output: str, command: str = "", path: str = "") -> Iterator[Shown]:
    """Yields what `output` shows, then each text quoted in it. `output` is from a `command` or a viewer of `path`."""
    printed = viewed_path(command)
    return _shown_in(output, printed or path, is_verbatim=bool(printed), depth=0)


def _shown_in(output: str, path: str, is_verbatim: bool, depth: int) -> Iterator[Shown]:
    """`is_verbatim` says that the command prints the file unchanged, as `cat` does."""
    text = wrappers.plain(output)
    inside = list(wrappers.texts_inside(text)) if depth < _MAX_DEPTH else []
    is_wrapper = wrappers.is_json(text) and 2 * sum(map(len, inside)) > len(text) and not path.endswith(_JSON_FILES)
    if not is_wrapper:
        yield _files_of(text, path, is_verbatim)
    for each in inside:
        # A string in a source file is no view of that file.
        if is_wrapper:
            yield from _shown_in(each, path, is_verbatim, depth + 1)
        elif not path or 4 * len(each) > len(text) or path.endswith(_JSON_FILES):
            yield from _shown_in(each, "", False, depth + 1)


def _files_of(text: str, path: str, is_verbatim: bool) -> Shown:
    views = gutters.views_in(text)
    is_mostly_numbered = 2 * sum(view.shown_chars for view in views if view.is_numbered) > len(text)
    if path and not is_mostly_numbered:
        tagged = [File(path, view.text) for view in views if 2 * view.shown_chars > len(text)]
        return Shown([File(path, text), *tagged], "")
    name = path
    heading = _HEADING.search(text) if views and not path else None
    if heading:
        name = next(filter(None, heading.groups()))
    files = [File(view.path or name, view.text) for view in views]
    if is_verbatim:
        files.insert(0, File(path, text))  # The line numbers may be the file's own, as a table's are.
    return Shown(files, other="" if is_mostly_numbered else text)
