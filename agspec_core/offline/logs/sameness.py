"""Recognises a reply that a log holds twice, so that replay counts it once."""

import json
import re

from agspec_proto.chat.results import arguments_of
from agspec_proto.chat.turns import Turn

_RANDOM_PART = re.compile(r"[0-9a-f]{16,}$|(?<![0-9A-Za-z])[0-9A-Za-z]{9,}$")
_UUID_DASH = re.compile(r"-(?=[0-9a-f]{4}(?:-|[0-9a-f]{8}$)|[0-9a-f]{12}$)")
_NOT_A_LETTER = re.compile(r"[\W_]+")
_MAX_ID_CHARS = 80


def random_part(id: str) -> str:
    """Returns the id's random part, which is empty for an id that only counts, like `call_3` or `functions.bash:0`."""
    match = _RANDOM_PART.search(_UUID_DASH.sub("", id[-_MAX_ID_CHARS:]))
    part = match[0] if match else ""
    is_mixed = not (part.isdigit() or (part.isalpha() and part[1:] in (part[1:].lower(), part[1:].upper())))
    return part.lower() if is_mixed and len(set(part)) > 5 else ""


def wording(turn: Turn) -> str:
    """Returns a reply without what clients change: thinking, spaces, punctuation, and how arguments are encoded."""
    values = (value for call in turn.calls for _, value in sorted(arguments_of(call).items()))
    arguments = (
        each if isinstance(each, str) else json.dumps(each, ensure_ascii=False, sort_keys=True) for each in values
    )
    return _NOT_A_LETTER.sub("", turn.text.rpartition("</think>")[2] + "".join(arguments)).lower()
