"""A form is a way in which a model may quote a file: as it is, as a diff's kept or removed lines, or JSON-escaped."""

import json
from enum import IntEnum


class Form(IntEnum):
    """The values are those of `Form` in engine.proto."""

    RAW = 0
    SPACE = 1
    MINUS = 2
    ESCAPED = 3
    RESPELLED = 6
    """This form marks text that the sidecar rewrote to match how a reply was copying it. No file is indexed in it."""


_PREFIXES = {Form.SPACE: " ", Form.MINUS: "-"}


def render(text: str, form: Form, *, starts_line: bool = True, is_last: bool = True) -> str:
    """Returns `text` in a form. Tokenize the result whole, as a prefix or an escape often merges with its neighbour.

    A file's rendered pieces add up to the rendered file, if only the first `starts_line` and only the last `is_last`.
    """
    if form is Form.ESCAPED:
        return json.dumps(text, ensure_ascii=False)[1:-1]
    prefix = _PREFIXES.get(form, "") if text else ""
    body = text.removesuffix("\n") if is_last else text
    return (prefix if starts_line else "") + body.replace("\n", "\n" + prefix) + text[len(body) :]


def forms_for(*, diffs: bool, json_tool_calls: bool) -> tuple[Form, ...]:
    """Returns the forms to index. The raw form is always among them, since a model quotes files in its prose too."""
    if json_tool_calls:
        return Form.RAW, Form.ESCAPED
    return (Form.RAW, Form.SPACE, Form.MINUS) if diffs else (Form.RAW,)
