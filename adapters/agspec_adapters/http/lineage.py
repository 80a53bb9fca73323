"""Follows conversations that carry no id.

A request inherits a session only if it goes on from the very reply that the session last gave, and
only once. So a session never holds text that its requests have not sent or been sent, even between
rollouts with one prompt. A fork or a retry starts a new session.
"""

import re
import secrets
from collections import OrderedDict
from typing import Any

from agspec_adapters.http.identity import digest
from agspec_adapters.http.messages import Turn

_MAX_ENTRIES = 20_000
_RANDOM_ID = re.compile(r".*[0-9a-f]{16}|[0-9A-Za-z]{9}")  # vLLM's, or Mistral's.
_MAX_PROMPT_ENDS = 2048
_TAIL_CHARS = 32


class Lineage:
    def __init__(self) -> None:
        self._secrets: OrderedDict[str, str] = OrderedDict()
        # Where the last replies to plain prompts ended: the length, and a hash of the text just before.
        self._ends: OrderedDict[tuple[int, int], None] = OrderedDict()

    def claim(self, caller: str, body: dict[str, Any], turns: list[Turn]) -> str:
        """The secret of the session that the request continues, or an empty one."""
        if isinstance(prompt := body.get("prompt"), str):
            ends = [end for end, tail in reversed(self._ends) if _tail(prompt, end) == tail]
            keys = [digest(caller, prompt[:end]) for end in sorted(ends, reverse=True)[:8]]
        elif previous := body.get("previous_response_id"):
            keys = [digest(caller, "response", previous)]
        else:
            replies = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
            keys = [_key(caller, turns[:number], turns[number]) for number in replies[-1:]]
        return next((self._secrets.pop(key) for key in keys if self._secrets.get(key)), "")

    def offer(self, caller: str, body: dict[str, Any], turns: list[Turn], reply: Turn, id: str, secret: str) -> None:
        """Let whoever goes on from `reply` have the session."""
        if isinstance(prompt := body.get("prompt"), str):
            text = prompt + reply.text
            key = digest(caller, text)
            self._ends[len(text), _tail(text, len(text))] = None
        elif body.get("previous_response_id"):
            key = digest(caller, "response", id)
        else:
            key = _key(caller, turns, reply)
        # Two sessions can give one reply after different reasoning. Then neither can be told from the other.
        self._secrets[key] = "" if key in self._secrets else secret
        if len(self._secrets) > _MAX_ENTRIES:
            self._secrets.popitem(last=False)
        if len(self._ends) > _MAX_PROMPT_ENDS:
            self._ends.popitem(last=False)


def _key(caller: str, before: list[Turn], reply: Turn) -> str:
    """A random call id names a reply even after the scaffold has shortened the history before it."""
    if reply.calls and _RANDOM_ID.fullmatch(reply.calls[0].id):
        return digest(caller, "call", reply.calls[0].id)
    if reply.calls:
        return secrets.token_hex()  # Calls that are only numbered could be any rollout's, so nothing matches.
    return digest(caller, [(turn.role, turn.text.strip()) for turn in (*before, reply)])


def _tail(text: str, end: int) -> int:
    return hash(text[max(0, end - _TAIL_CHARS) : end])
