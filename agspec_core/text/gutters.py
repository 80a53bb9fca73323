"""Recovers file text from a tool's output by removing gutters, as of `cat -n` or grep. No tool's format is known here.

A gutter is a number that counts the lines, with anything before it, or else a tag, such as a path or a hash. Its
separator is whatever all the lines have next in common. A `rest` is a line after its number or tag.
"""

import itertools
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_NUMBER = re.compile(r"\d+")
_MAX_GUTTER_CHARS, _MAX_NUMBERS = 240, 16  # These bound the search for numbers in each line.
_MIN_NUMBERED, _MIN_TAGGED = 3, 5  # A gutter needs this many lines.
_BARS = "|│┃║¦§→▶»>"  # Nothing but spaces belongs to a gutter after one of these.

_HASH = re.compile(rf"\w{{1,12}}(?= ?[{_BARS}:\]\t]|$)")
_CLOSING = re.compile(r"(?:</[\w-]+>|\$| ?[|│])$")
_PATH = r"[^\s:]{1,200}\.\w{1,8}"
_PATH_PREFIX = re.compile(rf"({_PATH})[:-]")
_TAG = re.compile(r" *(?! )[\[<(]?([\w./-]{0,200}(?:#\w{1,8})?) *(?=([^\w ]))")


@dataclass(frozen=True)
class View:
    """A view is the part of a file that a tool showed, without its gutter."""

    text: str
    shown_chars: int
    """The tool printed this many characters for the view, gutter included."""
    is_numbered: bool
    path: str = ""


class _Place(NamedTuple):
    """A number stands in the line with this index, between these columns."""

    line: int
    start: int
    end: int


@dataclass
class _Run:
    """A run is a series of lines whose numbers count up."""

    first_number: int
    rows: list[_Place] = field(default_factory=list)
    """Each line of the run has its number in one place."""
    rivals: list[tuple[int, _Place]] = field(default_factory=list)
    """A line may hold its number in further places. Each is listed with the line's position in `rows`."""

    def settle(self, lines: Sequence[str]) -> None:
        """Picks the place that is most like the other lines', since a hash or a date may hold a line's number too."""
        if not self.rivals:
            return

        def sign_before(place: _Place) -> str:
            return lines[place.line][place.start - 1 : place.start]

        sign = statistics.mode(map(sign_before, self.rows))
        column = statistics.median_low(place.end for place in self.rows)
        for row, rival in self.rivals:
            self.rows[row] = min(self.rows[row], rival, key=lambda at: (sign_before(at) != sign, abs(at.end - column)))


def views_in(text: str) -> list[View]:
    lines = text.split("\n")
    taken = bytearray(len(lines))
    found = []
    for run in sorted(_counting_runs(lines), key=lambda run: -len(run.rows)):
        start = run.rows[0].line
        end = run.rows[-1].line + 1
        if any(taken[start:end]):
            continue
        if view := _numbered_view(lines, run):
            taken[start:end] = b"\1" * (end - start)
            found.append((start, view))
    found += _tagged_views(["" if is_taken else line for line, is_taken in zip(lines, taken, strict=True)])
    return [view for _, view in sorted(found, key=lambda each: each[0]) if view.text.strip()]


def _counting_runs(lines: Sequence[str]) -> Iterator[_Run]:
    """Yields each run of lines whose numbers count up. Blank lines may have no number, and may or may not count."""
    open_runs: dict[tuple[int, str], _Run] = {}  # The key is a run's last number, and the sign after that number.
    blanks = 0
    for index, line in enumerate(lines):
        if not line.strip():
            blanks += 1
            continue
        continued: dict[tuple[int, str], _Run] = {}
        for match in itertools.islice(_NUMBER.finditer(line, 0, _MAX_GUTTER_CHARS), _MAX_NUMBERS):
            sign = line[match.end() : match.end() + 1].strip().replace("-", ":")
            if len(match[0]) > 9:
                continue
            number = int(match[0])
            place = _Place(index, *match.span())
            if run := continued.get((number, sign)):
                run.rivals.append((len(run.rows) - 1, place))
            else:
                run = open_runs.pop((number - 1, sign), None) or open_runs.pop((number - 1 - blanks, sign), None)
                run = run or _Run(number)
                run.rows.append(place)
                continued[number, sign] = run
        yield from (run for run in open_runs.values() if len(run.rows) >= _MIN_NUMBERED)
        open_runs = continued
        blanks = 0
    yield from (run for run in open_runs.values() if len(run.rows) >= _MIN_NUMBERED)


def _numbered_view(lines: Sequence[str], run: _Run) -> View | None:
    run.settle(lines)
    rests = [lines[index][end:] for index, _, end in run.rows]
    widths = [end - start for _, start, end in run.rows]
    if len({start for _, start, _ in run.rows}) == 1 and len(set(widths)) > 1:
        rests = _without_padding(rests, widths)
    bare = _without_separator(rests, starts_file=run.first_number <= 1)
    # A number that runs into the text is part of it, as in `x1, x2, x3`.
    if sum(map(len, bare)) == sum(map(len, rests)):
        return None
    start = run.rows[0].line
    end = run.rows[-1].line + 1
    by_index = {place.line: line for place, line in zip(run.rows, _without_closing(bare), strict=True)}
    path = _PATH_PREFIX.fullmatch(lines[start][: run.rows[0].start])
    text = "".join(f"{by_index.get(index, '')}\n" for index in range(start, end))
    return View(text, sum(map(len, lines[start:end])) + end - start, True, path[1] if path else "")


def _without_padding(rests: list[str], widths: list[int]) -> list[str]:
    """Returns the lines without the padding after short numbers. Even indentation tells padding from a plain space."""
    pads = [
        (len(rest) - len(rest.lstrip(" ")), width) for rest, width in zip(rests, widths, strict=True) if rest.strip()
    ]

    def disagreement(parities: list[int]) -> int:
        return min(sum(parities), len(parities) - sum(parities))

    widest = max(widths)
    is_padded = disagreement([(pad + width) % 2 for pad, width in pads]) < disagreement([pad % 2 for pad, _ in pads])
    if is_padded and all(pad >= widest - width for pad, width in pads):
        return [rest[widest - width :] for rest, width in zip(rests, widths, strict=True)]
    return rests


def _tagged_views(lines: Sequence[str]) -> Iterator[tuple[int, View]]:
    def gutter(line: str) -> tuple[object, int]:
        """Returns what the line's gutter must share with its neighbours', and the column where its separator starts."""
        if path := _PATH_PREFIX.match(line):
            return path[1], path.end(1)
        tag = _TAG.match(line)
        if not tag:
            return None, 0
        if tag[2] in _BARS:
            return (tag[2],), tag.end()
        # Other signs are common in code, so they count only after tags of one width, such as hashes.
        if len(tag[1]) > 1 and tag[2] not in "(,.=":
            return (tag[2], tag.start(1), tag.end()), tag.end()
        return None, tag.end()

    start = 0
    for key, group in itertools.groupby(((*gutter(line), line) for line in lines), key=lambda row: row[0]):
        rows = list(group)
        if key and len(rows) >= _MIN_TAGGED:
            bare = _without_closing(_without_separator([line[end:] for _, end, line in rows], starts_file=False))
            shown = sum(len(line) + 1 for _, _, line in rows)
            yield start, View("\n".join(bare) + "\n", shown, False, key if isinstance(key, str) else "")
        start += len(rows)


def _without_separator(rests: list[str], *, starts_file: bool) -> list[str]:
    has_sign = False
    for _ in range(8):
        length_of = _next_column(list(filter(str.strip, rests)))
        if not length_of:
            break
        is_last = next(filter(str.strip, rests)).lstrip(" ")[0] in _BARS
        rests = [rest[length_of.get(rest, len(rest)) :] for rest in rests]
        has_sign = True
        if is_last:
            break
    filled = list(filter(str.strip, rests))
    lead = _shared_start([rest[: len(rest) - len(rest.lstrip())] for rest in filled])
    # What is left is the gutter's own space, then any indentation that all these lines have.
    if blank := min((rest for rest in rests if rest and not rest.strip()), key=len, default=""):
        width = len(_shared_start([lead, blank]))
    elif starts_file:
        width = len(lead)
    elif lead.startswith("\t"):
        # A tab after a sign is the text's own, unless the text is indented with spaces.
        is_gutter_tab = not has_sign or any(rest.startswith("\t ") for rest in filled)
        width = 1 if is_gutter_tab else 0
    else:
        spaces = len(lead) - len(lead.lstrip(" "))
        width = spaces % 2 if has_sign else spaces % 4 or min(len(lead), 1)
    return [rest[width:] for rest in rests]


def _next_column(rests: list[str]) -> dict[str, int]:
    """Returns for each line the length of the sign or hash that all the lines start with, or {} if there is none."""
    if len(rests) < 2:
        return {}
    bars = {rest.lstrip(" ")[0] for rest in rests}
    if bars <= set(_BARS) or (bars == {":"} and not any(rest.lstrip(" ").startswith("::") for rest in rests)):
        return {rest: len(rest) - len(rest.lstrip(" ")) + 1 for rest in rests}
    signs = {rest[0] for rest in rests}
    # grep marks matches with a colon, and the lines around them with a dash.
    if signs <= {":", "-"} or (len(signs) == 1 and not (rests[0][0].isalnum() or rests[0][0].isspace())):
        return dict.fromkeys(rests, 1)
    matches = {rest: _HASH.match(rest) for rest in rests}
    hashes = {rest: match[0] for rest, match in matches.items() if match}
    separators = {rest[len(each) :][:1] for rest, each in hashes.items()} - {""}
    if len(hashes) == len(matches) and len(separators) == 1 and len(set(hashes.values())) > 1:
        return {rest: len(each) for rest, each in hashes.items()}
    return {}


def _without_closing(lines: list[str]) -> list[str]:
    """Removes an ending that all the lines share, if it is a closing tag, a `$` or a table's border."""
    shared = _shared_start([line[:-40:-1] for line in lines])[::-1]
    closing = _CLOSING.search(shared)
    return [line[: -len(closing[0])] for line in lines] if closing else lines


def _shared_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (they are not paths)
