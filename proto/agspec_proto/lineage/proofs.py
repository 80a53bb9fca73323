"""How a request without a session id shows that it goes on from a session's last reply.

A proof is a hash. A reply is offered under several, and the next request claims it with any of them, so a client may
rewrite most of what it resends. docs/security.md says what each is worth.
"""

import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from agspec_proto.chat.results import arguments_of
from agspec_proto.chat.turns import Turn

PromptEnd = int
"""Where a plain prompt's reply ended: the length in bytes, above 32 bits of a checksum of the last few."""

_RANDOM_PART = re.compile(r"[0-9a-f]{16,}$|(?<![0-9A-Za-z])[0-9A-Za-z]{9,}$")
_UUID_DASH = re.compile(r"-(?=[0-9a-f]{4}(?:-|[0-9a-f]{8}$)|[0-9a-f]{12}$)")
_NOT_A_LETTER = re.compile(r"[\W_]+")
_WINDOW, _SHORT_ID = 12, 9  # Mistral's templates cut ids to nine characters.
_MAX_CALLS, _MAX_ID_CHARS, _LOOK_BACK = 4, 80, 8
# In letters and digits. A shorter reply than the first is one that any run might give.
_ENOUGH_WITH_CONTEXT, _ENOUGH_ALONE = 20, 200
_TAIL_BYTES, _MAX_PROMPT_PROOFS = 32, 8


class Proofs(NamedTuple):
    by_id: list[bytes]
    """Of a random id in a reply, which only its client has."""
    by_whole: list[bytes]
    """Of a whole request and its whole reply. Whoever has one has nothing to learn from them."""
    by_text: list[bytes]
    """Of a reply's wording, which another user may have got too."""

    def all(self) -> list[bytes]:
        return [*self.by_id, *self.by_whole, *self.by_text]


def proof(*parts: str | bytes) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        data = part if isinstance(part, bytes) else part.encode(errors="replace")
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.digest()


def random_part(id: str) -> str:
    """Empty for an id that only counts, such as `call_3` or `functions.bash:0`."""
    match = _RANDOM_PART.search(_UUID_DASH.sub("", id[-_MAX_ID_CHARS:]))
    part = match[0] if match else ""
    is_mixed = not (part.isdigit() or (part.isalpha() and part[1:] in (part[1:].lower(), part[1:].upper())))
    return part.lower() if is_mixed and len(set(part)) > 5 else ""


def offered_by_id(caller: str, reply: Turn) -> list[bytes]:
    proofs = []
    for part in filter(None, (random_part(call.id) for call in reply.calls[:_MAX_CALLS])):
        ends = {end for size in (_WINDOW, _SHORT_ID) for end in (part[:size], part[-size:])}
        proofs += [proof(caller, "id", end) for end in ends]
    return proofs


def claimed_by_id(caller: str, turns: Sequence[Turn]) -> list[bytes]:
    replies = [turn for turn in turns if turn.role == "assistant" and turn.calls]
    # A client may add a turn of its own in the model's name, so ids are also sought in the one before.
    ids = [_letters(call.id[-_MAX_ID_CHARS:]) for reply in replies[-2:] for call in reply.calls[:_MAX_CALLS]]
    windows = {id[start : start + _WINDOW] for id in ids for start in range(max(1, len(id) - _WINDOW + 1))}
    return [proof(caller, "id", window) for window in windows if len(window) >= _SHORT_ID]


def by_whole(caller: str, request: object, reply: Turn) -> bytes:
    """`request` is all the JSON that could have reached the prompt."""
    return proof(
        caller, "whole", json.dumps(request, sort_keys=True), _letters(reply.reasoning + reply.text), wording(reply)
    )


def prompt_end(text: bytes, length: int) -> PromptEnd:
    return length << 32 | zlib.crc32(text[max(0, length - _TAIL_BYTES) : length])


def claimed_by_prompt(caller: str, prompt: bytes, ends: Iterable[PromptEnd]) -> list[bytes]:
    """A plain prompt must start with an earlier one and its whole reply. That is offered as `proof(caller, text)`."""
    fitting = {end >> 32 for end in ends if end >> 32 <= len(prompt) and prompt_end(prompt, end >> 32) == end}
    return [proof(caller, prompt[:end]) for end in sorted(fitting)[-_MAX_PROMPT_PROOFS:]]


def wording(turn: Turn) -> str:
    """What clients leave as it is: not thinking, spaces, signs, or the order and escaping of arguments."""
    values = (value for call in turn.calls for _, value in sorted(arguments_of(call).items()))
    arguments = (
        each if isinstance(each, str) else json.dumps(each, ensure_ascii=False, sort_keys=True) for each in values
    )
    return _letters(turn.text.rpartition("</think>")[2] + "".join(arguments))


def task_of(turns: Iterable[Turn]) -> str:
    return next((turn.text.strip() for turn in turns if turn.role == "user"), "")


def by_text(caller: str, before: Sequence[Turn], reply: Turn) -> Iterator[bytes]:
    text, earlier = wording(reply), [turn for turn in before if turn.role == "assistant"][-_LOOK_BACK:]
    # Calls such as `ls` say little. So a short reply counts only with those before it, or with all the results too.
    if len(text) < _ENOUGH_WITH_CONTEXT:
        said = (turn.text.strip() for turn in before if turn.role in ("user", "tool"))
        yield proof(caller, "history", *said, text, *(call.name for call in reply.calls))
    while len(text) < _ENOUGH_WITH_CONTEXT and earlier:
        text += wording(earlier.pop())
    if len(text) >= _ENOUGH_ALONE:
        yield proof(caller, "text", text)
    if len(text) >= _ENOUGH_WITH_CONTEXT:
        last_id = next((call.id for turn in reversed(earlier) for call in turn.calls), "")
        contexts = task_of(before), before[-1].text.strip() if before else "", wording(earlier[-1]) if earlier else ""
        yield from (proof(caller, "text", text, each) for each in {*contexts, random_part(last_id)} if each)


def _letters(text: str) -> str:
    return _NOT_A_LETTER.sub("", text).lower()
