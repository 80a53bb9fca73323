"""Computes the hashes with which a request without a session id shows that it contains an earlier request's inputs.

As in vLLM's prefix cache, a hash covers everything from the start of a request up to some point. `scope` names who may
share a session at all: callers with one API key, cache salt and group of rollouts.
"""

import hashlib
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agspec_proto.chat.requests import Request

PromptEnd = int
"""The end of a plain (non-chat) prompt is its length in bytes, shifted above a 32-bit checksum of its last bytes."""

_HASH_BYTES = 16
_TAIL_BYTES = 32
_MAX_PREFIXES = 256


class Hashes(NamedTuple):
    whole: bytes
    earlier: list[bytes]
    """There is one hash for each shorter request that the request could continue, the longest first."""


def hashes(request: Request, scope: str, prompt_ends: Iterable[PromptEnd] = ()) -> Hashes:
    """Returns the hash of the whole request, and of each point at which an earlier request could have ended.

    A conversation can end after any message. A plain prompt has no messages, so it can end at any of `prompt_ends`.
    """
    start = json.dumps([scope, len(request.prompts) == 1, request.has_token_ids, request.options], sort_keys=True)
    running = hashlib.blake2b(start.encode(), digest_size=_HASH_BYTES)
    prefixes = []
    for piece in _pieces(request, prompt_ends):
        running.update(piece)
        prefixes.append(running.digest())
    earlier = list(reversed(prefixes[-_MAX_PREFIXES:-1]))
    if request.previous_response:
        earlier.append(response_hash(scope, request.previous_response))
    return Hashes(running.digest(), earlier)


def response_hash(scope: str, response_id: str) -> bytes:
    """Returns the hash of a stored response's id, which stands for the inputs of that response."""
    return hashlib.blake2b(json.dumps([scope, response_id]).encode(), digest_size=_HASH_BYTES).digest()


def ends_of(request: Request) -> list[PromptEnd]:
    """Returns what a later request needs in order to find this one's plain prompt at the start of its own."""
    if len(request.prompts) != 1:
        return []
    return [_end(request.prompts[0], len(request.prompts[0]))]


def _pieces(request: Request, prompt_ends: Iterable[PromptEnd]) -> Iterator[bytes]:
    if len(request.prompts) == 1:
        prompt = request.prompts[0]
        lengths = set()
        for end in prompt_ends:
            length = end >> 32
            if length < len(prompt) and _end(prompt, length) == end:
                lengths.add(length)
        for start, stop in itertools.pairwise([0, *sorted(lengths), len(prompt)]):
            yield prompt[start:stop]
    else:
        for item in request.items:
            yield json.dumps(item, sort_keys=True).encode() + b"\n"


def _end(prompt: bytes, length: int) -> PromptEnd:
    return length << 32 | zlib.crc32(prompt[max(0, length - _TAIL_BYTES) : length])
