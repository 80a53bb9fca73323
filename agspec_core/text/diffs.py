"""Finds the diffs in a tool's output, and applies them to the sidecar's copies of the files."""

import bisect
import codecs
import contextlib
import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import unidiff

_NOWHERE = "/dev/null"
_HEADER = r"--- .*\n\+\+\+ .*\n(?=@@)"
_BODY = rf"(?:(?!{_HEADER})(?:[ +-].*|\\ No newline at end of file|)\n)*"
_HUNK = re.compile(rf"@@(?: -(\d{{1,9}}))?.*\n({_BODY})")
_FILE = re.compile(rf"^({_HEADER})((?:@@.*\n{_BODY})+)", re.MULTILINE)
_CODEX_FILE = re.compile(r"^\*\*\* (Add|Update|Delete) File: (.+)\n(?:\*\*\* Move to: (.+)\n)?", re.MULTILINE)
_MAX_TRIES = 32  # A hunk is tried at this many places on each side of the line that it names.


@dataclass(frozen=True)
class Hunk:
    line: int
    """The diff says that `old` starts at this line, from 1. Models get the number wrong, so it only breaks ties."""
    old: str
    new: str


@dataclass(frozen=True)
class Change:
    old_path: str | None
    """A new file has no old path."""
    path: str | None
    """A deleted file has no path."""
    hunks: tuple[Hunk, ...]


class _Edit(NamedTuple):
    end: int
    """The replaced lines stop before this line."""
    new_lines: list[str]


def changes_in(output: str) -> list[Change]:
    """Returns the changes of unified diffs and Codex's patches, wherever they stand in the output."""
    if "\n+++ " not in output and "*** Begin Patch" not in output:
        return []
    text = _CODEX_FILE.sub(_as_unified, output.replace("\r\n", "\n").removesuffix("\n") + "\n")
    changes = []
    # Each file is parsed apart, as unidiff gives up on a whole text in which one line only looks like a diff's.
    for header, hunks in _FILE.findall(text):
        with contextlib.suppress(unidiff.UnidiffParseError, ValueError):
            (file,) = unidiff.PatchSet(header + _HUNK.sub(_recounted, hunks))
            changes.append(
                Change(_path(file.source_file, "a/"), _path(file.target_file, "b/"), tuple(map(_hunk, file)))
            )
    return changes


def apply(text: str, change: Change) -> str | None:
    """Returns the changed text, or None unless each hunk fits `text` or is already in it. Hunks may be in any order."""
    lines = _lines(text)
    ends_with_newline = text.endswith("\n")
    places = defaultdict(list)
    for number, line in enumerate(lines):
        places[line].append(number)
    edits: dict[int, _Edit] = {}  # The key is the first replaced line.
    for hunk in change.hunks:
        old = _lines(hunk.old)
        new = _lines(hunk.new)
        # Models leave out the marker for a missing final newline, so only the marker changes the ending.
        if any(side and not side.endswith("\n") for side in (hunk.old, hunk.new)):
            ends_with_newline = hunk.new.endswith("\n") or not new
        starts = _find(old, lines, places, hunk.line - 1) if old else [min(hunk.line, len(lines))]
        only_adds = f"\n{hunk.old}" in f"\n{hunk.new}"
        if (not starts or only_adds) and (not new or _find(new, lines, places, hunk.line - 1)):
            continue
        # Neighbouring hunks may share their context, so an edit is only what lies between.
        head = _shared_lines(old, new)
        tail = _shared_lines(old[head:][::-1], new[head:][::-1])
        start = next((each for each in starts if each + head not in edits), None)
        if start is None:
            return None
        edits[start + head] = _Edit(start + len(old) - tail, new[head : len(new) - tail])
    result: list[str] = []
    done = 0
    for start, (end, new) in sorted(edits.items()):
        if start < done:
            return None
        result += lines[done:start] + new
        done = end
    result += lines[done:]
    ending = "\n" if result and ends_with_newline else ""
    return "\n".join(result) + ending


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def _shared_lines(old: list[str], new: list[str]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, old, new)))


def _find(block: list[str], lines: list[str], places: Mapping[str, list[int]], near: int) -> list[int]:
    """Returns the lines where `block` starts, the nearest first. Only close places of its rarest line are tried."""
    rarest = min(range(len(block)), key=lambda index: len(places.get(block[index], ())))
    found = places.get(block[rarest], [])
    middle = bisect.bisect(found, near + rarest)
    starts = (place - rarest for place in found[max(0, middle - _MAX_TRIES) : middle + _MAX_TRIES])
    fitting = (start for start in starts if start >= 0 and lines[start : start + len(block)] == block)
    return sorted(fitting, key=lambda start: abs(start - near))


def _as_unified(heading: re.Match[str]) -> str:
    action, path, moved_to = heading.groups()
    old = _NOWHERE if action == "Add" else f"a/{path}"
    new = _NOWHERE if action == "Delete" else f"b/{moved_to or path}"
    return f"--- {old}\n+++ {new}\n@@\n"


def _recounted(hunk: re.Match[str]) -> str:
    """Returns the hunk with true line counts. Models get them wrong or leave them out, and unidiff goes by them."""
    start = hunk[1] or 1
    body = [line or " " for line in hunk[2].rstrip("\n").split("\n")]
    if not any(line[0] in "+-" for line in body):
        return ""
    old = sum(1 for line in body if line[0] in " -")
    new = sum(1 for line in body if line[0] in " +")
    return "\n".join([f"@@ -{start},{old} +{start},{new} @@", *body, ""])


def _path(name: str, prefix: str) -> str | None:
    path = name.strip()
    if len(path) > 1 and path[0] == path[-1] == '"':  # git quotes an unusual name as C would, byte by byte.
        unescaped = codecs.decode(path[1:-1].encode(), "unicode_escape", "replace")
        path = unescaped.encode("latin-1", "replace").decode(errors="replace")
    return None if path == _NOWHERE else path.removeprefix(prefix)


def _hunk(hunk: unidiff.Hunk) -> Hunk:
    for line, after in itertools.pairwise(hunk):
        if after.line_type == unidiff.constants.LINE_TYPE_NO_NEWLINE:
            line.value = line.value.removesuffix("\n")
    old = "".join(line.value for line in hunk.source_lines())
    new = "".join(line.value for line in hunk.target_lines())
    return Hunk(hunk.source_start, old, new)
