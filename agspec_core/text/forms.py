"""The forms in which a model writes text that it has read."""

import functools
import json
import operator
import re
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple


class Form(IntEnum):
    """A line prefix, then an escape. The values are those of `Form` in engine.proto."""

    RAW = 0
    SPACE = 1
    MINUS = 2
    ESCAPED = 3
    ESCAPED_SPACE = 4
    ESCAPED_MINUS = 5


_PREFIXES = {Form.SPACE: " ", Form.MINUS: "-", Form.ESCAPED_SPACE: " ", Form.ESCAPED_MINUS: "-"}
_ESCAPED = {Form.ESCAPED, Form.ESCAPED_SPACE, Form.ESCAPED_MINUS}
_CONTEXT_LINES = 3


def _in_json(text: str, *, as_ascii: bool = False) -> str:
    return json.dumps(text, ensure_ascii=as_ascii)[1:-1]


def _indented(old: str, new: str) -> Callable[[str], str]:
    return functools.partial(re.compile(f"^(?:{old})+", re.MULTILINE).sub, lambda run: run[0].replace(old, new))


def _replacing(table: dict[str, str]) -> Callable[[str], str]:
    return operator.methodcaller("translate", str.maketrans(table))


INDENTS: dict[str, Callable[[str], str]] = {
    "": str,
    **{f"tab as {width}": _indented("\t", " " * width) for width in (4, 2, 8)},
    **{f"{width} as tab": _indented(" " * width, "\t") for width in (4, 2)},
}
LITERALS: dict[str, Callable[[str], str]] = {
    "": str,
    "json": _in_json,
    "single quotes": _replacing({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\t": "\\t", "\r": "\\r"}),
    "backticks": _replacing({"\\": "\\\\", "`": "\\`"}),
    "xml": _replacing({"&": "&amp;", "<": "&lt;", ">": "&gt;"}),
}


class Spelling(NamedTuple):
    """A form, with what else a model may do to a text. Counts know it by its form alone."""

    form: Form
    indent: str = ""
    """Of INDENTS."""
    literal: str = ""
    """Of LITERALS: the string that the text stands in, inside the form's own escape."""

    def render(self, text: str, *, as_ascii: bool = False) -> str:
        """Tokenise the result whole: a prefix or an escape often merges with its neighbour into one token."""
        text = INDENTS[self.indent](text)
        if text and (prefix := _PREFIXES.get(self.form)):
            body = text.removesuffix("\n")
            text = prefix + body.replace("\n", "\n" + prefix) + text[len(body) :]
        text = LITERALS[self.literal](text)
        return _in_json(text, as_ascii=as_ascii) if self.form in _ESCAPED else text

    def render_piece(self, piece: str, is_first: bool, is_last: bool) -> str:
        """The renderings of a text's pieces, joined, are the text's."""
        rendered = self.render(piece if is_last else f"{piece}.")
        return rendered[len(_PREFIXES.get(self.form, "")) * (not is_first) : len(rendered) - (not is_last)]

    def ascii_stretches(self, text: str) -> list[str]:
        """JSON may also spell a character as an escape. These are the stretches of `text` that then differ."""
        if self.form not in _ESCAPED or text.isascii():
            return []
        lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
        stretches: list[list[int]] = []
        for number in (number for number, line in enumerate(lines) if not line.isascii()):
            if not stretches or number - _CONTEXT_LINES > stretches[-1][1] + _CONTEXT_LINES:
                stretches.append([max(0, number - _CONTEXT_LINES), 0])
            stretches[-1][1] = number + 1 + _CONTEXT_LINES
        return [self.render("".join(lines[start:end]), as_ascii=True) for start, end in stretches]

    def of(self, text: str) -> "Spelling":
        """Without a change of indentation that would leave this text as it is."""
        return self._replace(indent="") if self.indent and INDENTS[self.indent](text) == text else self

    def with_its_pair(self) -> tuple["Spelling", ...]:
        """A diff needs both of its prefixes."""
        is_escaped = self.form in _ESCAPED
        pair = [form for form in _PREFIXES if (form in _ESCAPED) == is_escaped]
        return tuple(self._replace(form=form) for form in pair) if self.form in pair else (self,)


def render(text: str, form: Form) -> str:
    return Spelling(form).render(text)


def forms_for(*, diffs: bool, json_tool_calls: bool | None) -> tuple[Form, ...]:
    """The first guess at a session's forms; `None` covers both kinds of tool call.

    Raw is always there, since a model quotes files in its prose too.
    """
    forms = [Form.RAW]
    if diffs and json_tool_calls is not True:
        forms += [Form.SPACE, Form.MINUS]
    if json_tool_calls is not False:
        forms += [Form.ESCAPED, Form.ESCAPED_SPACE, Form.ESCAPED_MINUS] if diffs else [Form.ESCAPED]
    return tuple(forms)
