"""Finds how a session's model spells the text that it copies, from its replies."""

import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence

from agspec_core.text.forms import INDENTS, LITERALS, Form, Spelling

_RAW = Spelling(Form.RAW)
# The plainest first, so that it is the one taken where several fit.
_KNOWN = sorted(
    itertools.starmap(Spelling, itertools.product(Form, INDENTS, LITERALS)),
    key=lambda each: bool(each.indent) + bool(each.literal),
)
_MAX_SPELLINGS = 9
_EVIDENCE = 2  # Lines that only a new spelling explains, before it is built.
_PATIENCE = 8  # Replies that copy something, before a spelling that none has used is dropped.
_PRIOR_SESSIONS = 16
# These bound the work for one reply.
_SAMPLES, _SEARCHED_CHARS, _OCCURRENCES, _MAX_LINE_CHARS = 12, 1 << 20, 3, 400

# Escapes and entities are skipped. No spelling changes what is left.
_UNSPELLED = re.compile(r"""\\+.|&\w{2,4};|(\w[^\\\n\t\r"'`<>&\x7f-\U0010ffff]{11,80})""")
_NOT_LETTERS = re.compile(r"\\+(?:[nrt]|u\w{4})?|&(?:amp;)*(?:lt;|gt;)?|[^A-Za-z0-9\\&]+")
# Both show a spelling before anything is copied in it: a diff's heading by the line break before it, and JSON by a
# string with one.
_DIFF = re.compile(r"(?<!\\)(\n|\\n|\\\\n)(?:@@ -\d|@@ \.\.\. @@|\*\*\* Update File: )")
_JSON = re.compile(r'(?<!\\)(\\?)"\w{1,40}\1": ?\1"(?:[^\\\n"]|\\{1,3}[^\\n\n]){0,200}?\1\\n')
# At the start of the reply, of a block or of a tool's argument. Source code holds JSON too, but elsewhere.
_JSON_START = re.compile(r'(?:\A|[\]>]|```json|\n\n)\s{0,9}(?:\[\s{0,9})?\{\s{0,9}"')
_BY_DEPTH = (Spelling(Form.ESCAPED), Spelling(Form.ESCAPED, literal="json"))
_DIFFS_BY_DEPTH = (Spelling(Form.SPACE), Spelling(Form.ESCAPED_SPACE), Spelling(Form.ESCAPED_SPACE, literal="json"))


class Prior:
    """The spellings that recent sessions have used. It holds no text."""

    def __init__(self) -> None:
        self.sessions: deque[Habits] = deque(maxlen=_PRIOR_SESSIONS)

    def usual(self) -> list[Spelling]:
        sessions = tuple(self.sessions)
        counts = Counter(spelling for each in sessions for spelling in each.used)
        return sorted(spelling for spelling, count in counts.items() if 2 * count >= len(sessions))


class Habits:
    """One thread at a time may change it."""

    def __init__(self, prior: Prior | None = None) -> None:
        self.spellings: tuple[Spelling, ...] = (_RAW,)
        """Those to build. A model always quotes in its prose, so raw stays."""
        self.used: frozenset[Spelling] = frozenset()
        self._prior = prior
        self._expected: set[Form] = set()
        self._evidence: Counter[Spelling] = Counter()
        self._unused_for: Counter[Spelling] = Counter()
        self._add(prior.usual() if prior else ())

    def expect(self, forms: Iterable[Form]) -> None:
        """A guess counts once, so it does not bring back what was dropped."""
        self._add(Spelling(form) for form in forms if form not in self._expected)
        self._expected.update(forms)

    def forms_with(self, guess: Iterable[Form]) -> list[Form]:
        return sorted({each.form for each in self.spellings} | (set(guess) - self._expected))

    def note(self, reply: str, known: Sequence[str]) -> None:
        """`known`: the texts that it may have copied from, the likeliest first."""
        used = set()
        for lines in _sources(reply, known):
            if fitting := _fitting(self.spellings, lines, reply):
                used.update(fitting)
            elif fitting := _fitting(_KNOWN, lines, reply):
                self._evidence[fitting[0]] += 1
                used.update(fitting[:1] if self._evidence[fitting[0]] >= _EVIDENCE else ())
        if used:
            self._unused_for.update(self.spellings)
        if start := _JSON_START.search(reply):  # That alone does not keep a spelling.
            self._add(_BY_DEPTH[len(each[1])] for each in _JSON.finditer(reply, start.start()))
        used.update(_DIFFS_BY_DEPTH[len(each[1]) - 1] for each in _DIFF.finditer(reply))
        if used and self._prior and not self.used:
            self._prior.sessions.append(self)
        self.used = self.used.union(*(each.with_its_pair() for each in used))
        self._add(sorted(self.used))
        self.spellings = tuple(
            each for each in self.spellings if each == _RAW or each in self.used or self._unused_for[each] < _PATIENCE
        )

    def _add(self, spellings: Iterable[Spelling]) -> None:
        self.spellings = tuple(dict.fromkeys([*self.spellings, *spellings]))[:_MAX_SPELLINGS]


def _sources(reply: str, known: Sequence[str]) -> Iterator[list[str]]:
    """For some stretches of the reply: the known lines that hold it, and that the reply has in some spelling."""
    stretches = list(dict.fromkeys(filter(None, _UNSPELLED.findall(reply))))
    letters = _letters(reply)
    ends = itertools.accumulate(map(len, known), initial=0)
    texts = [(text, _SEARCHED_CHARS - end) for text, end in zip(known, ends, strict=False) if end < _SEARCHED_CHARS]
    for stretch in stretches[:: 1 + len(stretches) // _SAMPLES]:
        found = (line for text, reach in texts for line in _lines_with(stretch.rstrip(), text, reach))
        lines = set(itertools.islice(found, _OCCURRENCES))
        if copied := [line for line in lines if len(line) < _MAX_LINE_CHARS and _letters(line) in letters]:
            yield copied


def _letters(text: str) -> str:
    return _NOT_LETTERS.sub("", text)


def _lines_with(stretch: str, text: str, reach: int) -> Iterator[str]:
    end = 0
    while (start := text.find(stretch, end, reach)) >= 0 and (end := text.find("\n", start) + 1):
        yield text[text.rfind("\n", 0, start) + 1 : end]


def _fitting(spellings: Iterable[Spelling], lines: Sequence[str], reply: str) -> list[Spelling]:
    """Those in which the reply has one of the lines whole, with the line break before it and its own."""
    return [each for each in spellings if any(each.render(f".\n{line}").partition(".")[2] in reply for line in lines)]
