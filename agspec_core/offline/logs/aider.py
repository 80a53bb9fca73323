"""Reads aider's `.aider.chat.history.md`. The log omits the files' text, so it understates the speed-up."""

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import Turn

_START = re.compile(r"^# aider chat started at .*$", re.MULTILINE)
_MODEL = re.compile(r"^> (?:Main model|Models?): (\S+)", re.MULTILINE)
_USAGE = re.compile(r"\d+ prompt tokens, |Tokens: .* sent")
_ROLES_BY_MARK = {"####": "user", ">": "tool", "": "assistant"}


class _Line(NamedTuple):
    mark: str
    """The mark is `####` for the user, `>` for aider, and empty for the model."""
    text: str


def is_history(text: str) -> bool:
    return _START.match(text.lstrip()) is not None


def parse(text: str, name: str) -> list[Trajectory]:
    """Returns a session for each time that aider was started."""
    # aider ends its own lines with two spaces, which sets them apart from a model's headings and
    # quotations, unless an editor has trimmed them.
    ending = "  " if re.search(r"^#### .*  $", text, re.MULTILINE) else ""
    return [_attempt(part, f"{name}#{number}", ending) for number, part in enumerate(_START.split(text)[1:], 1)]


def _attempt(text: str, name: str, ending: str) -> Trajectory:
    model = _MODEL.search(text)
    conversation = Conversation(name, model[1] if model else "")

    started = False  # Before the user's first message there is only aider's banner.
    for mark, group in itertools.groupby(_marked_lines(text, ending), lambda line: line.mark):
        lines = [line.text for line in group]
        body = "\n".join(line for line in lines if mark != ">" or not _USAGE.match(line)).strip("\n")
        if mark == "####":
            started = True
        if not (started and body.strip()):
            continue
        conversation.add(Turn(_ROLES_BY_MARK[mark], body))
    return conversation.finish()


def _marked_lines(text: str, ending: str) -> Iterator[_Line]:
    """Yields each line, split into its mark and its text.

    In a message of aider's with several lines, only the first has the mark, and only the last has the ending.
    """
    lines = text.split("\n")
    ends = [number for number, line in enumerate(lines) if line.endswith(ending)]
    message_end = -1
    last_mark = ">"
    for number, line in enumerate(lines):
        mark, _, rest = line.partition(" ")
        if number <= message_end:
            mark = ">"
            rest = line
        elif mark == ">" and last_mark and not line.endswith(ending):
            end = bisect.bisect(ends, number)
            if end < len(ends) and not lines[ends[end]].startswith(("> ", "#### ")):
                message_end = ends[end]
            else:
                mark = ""
        elif mark not in ("####", ">") or not line.endswith(ending):
            mark = ""
        yield _Line(mark, rest.removesuffix(ending) if mark else line)
        if line.strip():
            last_mark = mark
