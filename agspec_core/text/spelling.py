"""Infers how a model spells the text that it is copying, by comparing what it wrote with the source."""

import difflib
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

_WORD = re.compile(r"\\(?:u\w{4}|.)|([A-Za-z]{2,})")  # The first branch passes over an escape.
_UNKNOWN = "\0"  # This placeholder stands for an escape while the escape is being solved for.
_MAX_BREAK_CHARS = 48
_NOT_ASCII = re.compile(r"[^\0-\x7f]+")
_MAX_GAPS = 12
_MAX_CORRECTIONS = 3
_CODE = re.compile(r"[^\w\s]\S{1,11}")  # A code stands for a character, as `&lt;` or `%27` does.
_LIKE_AN_EDIT = re.compile(r"(?<![\\\w])\w|\S\n")


class Gap(NamedTuple):
    """A gap is the text between two copied words, as the source has it and as the model wrote it."""

    source: str
    written: str


@dataclass(frozen=True)
class Spelling:
    """A spelling is a rule for rewriting copied text, such as escaping it for JSON or dropping its line numbers."""

    gutter: str = ""
    """This pattern matches what the source has before each line, and the model leaves out."""
    margin: str | None = None
    """The model drops this text from each line's end, with the blanks around it. With None, line ends stay whole."""
    line_break: str = "\n"
    """The model writes this text between two lines: the first line's ending, and the second line's prefix."""
    indent: tuple[str, str] | None = None
    """The pair is one unit of indentation as the source has it, and as the model writes it."""
    escapes: frozenset[tuple[str, str]] = frozenset()
    unicode_escape: str = ""
    """If the model escapes every character beyond ASCII, it writes this prefix before the hex digits."""

    def write(self, source: str) -> str:
        """Returns `source` in this spelling. `source` may start and end in the middle of a line."""
        lines = source.split("\n")
        if len(lines) == 1:
            return self.escaped(source)
        if self.margin is not None:
            lines[:-1] = (line.rstrip().removesuffix(self.margin).rstrip() for line in lines[:-1])
        rest = [self.line(re.sub(f"^{self.gutter}", "", line)) for line in lines[1:]]
        return self.line_break.join([self.escaped(lines[0]), *rest])

    def line(self, text: str) -> str:
        if not self.indent:
            return self.escaped(text)
        width = len(text) - len(text.lstrip(" \t"))
        return text[:width].replace(*self.indent) + self.escaped(text[width:])

    def escaped(self, text: str) -> str:
        text = text.translate(self._table) if self.escapes else text
        if self.unicode_escape and not text.isascii():
            return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1].replace("\\u", self.unicode_escape), text)
        return text

    @functools.cached_property
    def _table(self) -> dict[int, str]:
        return {ord(char): escape for char, escape in self.escapes}

    def with_escape(self, char: str, escape: str) -> "Spelling":
        return replace(self, escapes=frozenset((dict(self.escapes) | {char: escape}).items()))


def _in_json(backslashes: int, *, as_ascii: bool) -> Spelling:
    """Returns the spelling inside a JSON string, with one backslash before `n`, or inside a nested one, with two."""
    slash = "\\" * backslashes
    escapes = {"\\": 2 * slash, '"': 2 * slash[1:] + '\\"', "\t": f"{slash}t", "\r": f"{slash}r"}
    return Spelling(
        line_break=f"{slash}n", escapes=frozenset(escapes.items()), unicode_escape=f"{slash}u" if as_ascii else ""
    )


PLAIN = Spelling()
# Inference starts from these, since one escaped line break makes JSON's other escapes likely. All are also tried
# without the source's trailing blanks, which a model seldom repeats.
_STARTS = [PLAIN, *(_in_json(count, as_ascii=as_ascii) for count in (1, 2) for as_ascii in (False, True))]
_FIRST_GUESSES = [*_STARTS, *(replace(each, margin="") for each in _STARTS)]


def infer(source: str, written: str, known: Sequence[Spelling]) -> Spelling:
    """Returns the spelling that explains the end of `written` best. It is one of `known`, or a correction of one.

    Where several fit, the first of `known` wins.
    """
    gaps, unfinished = _gaps(source, written)

    @functools.cache
    def explained(spelling: Spelling) -> list[bool]:
        """Returns whether each gap fits, the latest first. Lists compare in order, so later gaps outweigh earlier."""
        goes_on = spelling.write(unfinished.source).startswith(unfinished.written)
        return [goes_on, *(spelling.write(old) == new for old, new in gaps)]

    guesses = [*known, *_FIRST_GUESSES]
    best = max(guesses, key=explained)
    # The generator looks at `best` anew for each gap, so one correction may spare the next.
    unexplained = (gap for gap in gaps if best.write(gap.source) != gap.written)
    for gap in itertools.islice(unexplained, _MAX_CORRECTIONS):
        before = explained(best)
        fitting = [each for each in _escapes_for(gap, best) if all(map(bool.__ge__, explained(each), before))]
        for each in _layouts_for(gap, gaps, [best, *guesses]):
            # A word, or a sign at the end of a line, is more often an edit than a spelling, so it must be seen twice.
            is_doubtful = each.margin or _LIKE_AN_EDIT.search(each.line_break) or r"\w" in each.gutter
            gained = sum(1 for now, was in zip(explained(each), before, strict=True) if now and not was)
            if gained >= (2 if is_doubtful else 1):
                fitting.append(each)
        best = max([best, *fitting], key=explained)
    return best


def _gaps(source: str, written: str) -> tuple[list[Gap], Gap]:
    """Returns the gaps between the words that both texts have, the latest first, and the gap after the last word."""
    old = [word for word in _WORD.finditer(source) if word[1]]
    new = [word for word in _WORD.finditer(written) if word[1]]
    matcher = difflib.SequenceMatcher(None, [word[1] for word in old], [word[1] for word in new], autojunk=False)
    pairs = [(old[a + n], new[b + n]) for a, b, size in matcher.get_matching_blocks() for n in range(size)]
    gaps = [
        Gap(source[left[0].end() : right[0].start()], written[left[1].end() : right[1].start()])
        for left, right in itertools.pairwise(pairs)
    ]
    unfinished = Gap(source[pairs[-1][0].end() :], written[pairs[-1][1].end() :]) if pairs else Gap("", "")
    return list(dict.fromkeys(reversed(gaps)))[:_MAX_GAPS], unfinished


def _escapes_for(gap: Gap, spelling: Spelling) -> Iterator[Spelling]:
    """Yields each way to explain the gap by changing how one character is written."""
    for char in dict.fromkeys(re.findall(r"[^A-Za-z0-9 \n]", gap.source)):
        parts = spelling.with_escape(char, _UNKNOWN).write(gap.source).split(_UNKNOWN)
        length = (len(gap.written) - sum(map(len, parts))) // max(len(parts) - 1, 1)
        escape = gap.written[len(parts[0]) :][: max(length, 0)]
        is_escape = escape.removesuffix(char).strip("\\") in ("", char) and escape.endswith(char)
        is_code = char not in escape and _CODE.fullmatch(escape)
        if escape and (is_escape or is_code) and escape.join(parts) == gap.written:
            yield spelling.with_escape(char, escape)


def _layouts_for(gap: Gap, gaps: Sequence[Gap], bases: Sequence[Spelling]) -> Iterator[Spelling]:
    """Yields each way to explain a gap with one line break, by changing what one of `bases` puts around lines."""
    if gap.source.count("\n") != 1:
        return
    tail, head = gap.source.split("\n")
    for base in dict.fromkeys(replace(each, gutter="", margin=None, line_break="\n") for each in bases):
        kept = next(end for end in range(len(tail), -1, -1) if gap.written.startswith(base.escaped(tail[:end])))
        rest = gap.written[len(base.escaped(tail[:kept])) :]
        margin = tail[kept:].strip() if tail[kept:] else None
        for indent in dict.fromkeys(
            [base.indent or _tabs_or_spaces(gap), *(_indent_between(gap, other, base) for other in gaps)]
        ):
            spelling = replace(base, indent=indent, margin=margin)
            cut = next(cut for cut in range(len(head) + 1) if rest.endswith(spelling.line(head[cut:])))
            line_break = rest[: len(rest) - len(spelling.line(head[cut:]))]
            if 0 < len(line_break) <= _MAX_BREAK_CHARS and line_break.count("\n") <= 1:
                yield replace(spelling, gutter=_pattern_of(head[:cut]), line_break=line_break)


def _pattern_of(gutter: str) -> str:
    """Returns a pattern that never backtracks, and lets numbers, hashes and a diff's signs vary from line to line."""
    parts = re.findall(r"( *\w+)|((?:(?! *\w)\W)+)", gutter)
    return "".join(r"(?: *\w+)?" if word else rf"\W{{0,{len(signs)}}}" for word, signs in parts)


def _indent_between(gap: Gap, other: Gap, spelling: Spelling) -> tuple[str, str] | None:
    """Returns the unit of indentation, from how much deeper one line starts than another on each side of the copy."""
    starts = []
    for old, new in (gap, other):
        found = re.fullmatch(r"(.*)\n.*?([ \t]*)(\S*)", old)
        if not found:
            return None
        written = new.removeprefix(spelling.escaped(found[1].rstrip())).removesuffix(spelling.escaped(found[3]))
        starts.append((found[2], written))
    (old, new), (deep_old, deep_new) = sorted(starts)
    if old == deep_old or not (deep_old.startswith(old) and deep_new.startswith(new)):
        return None
    deeper_old = deep_old[len(old) :]
    deeper_new = deep_new[len(new) :]
    return _unit(deeper_old, deeper_new) if len(set(deeper_old)) == 1 and "\n" not in deeper_new else None


def _tabs_or_spaces(gap: Gap) -> tuple[str, str] | None:
    """Returns the unit of indentation if one side has tabs and the other spaces, the only case that one line shows."""
    old, new = (re.search(r"( +|\t+|(?:\\t)+|)[^\s\\]*$", side.rpartition("\n")[2]) for side in gap)
    unit = _unit(old[1], new[1]) if old and new and old[1] and new[1] else None
    return unit if unit and {"\t", "\\t"} & set(unit) and " " in "".join(unit) else None


def _unit(old: str, new: str) -> tuple[str, str]:
    levels = next(n for n in range(len(old), 0, -1) if all(each == each[: len(each) // n] * n for each in (old, new)))
    return old[: len(old) // levels], new[: len(new) // levels]
