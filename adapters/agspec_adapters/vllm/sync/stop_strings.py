"""Cuts a draft before it completes a stop string, since some vLLM releases return the token ids after the stop."""

from collections.abc import Sequence
from typing import Any

_SPARE_TOKENS = 16  # A stop string may have special tokens inside it, which the reply's text leaves out.
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def cut(draft: list[int], written: Sequence[int], params: Any, tokenizer: Any) -> list[int]:
    """Returns the longest prefix of `draft` that completes no stop string, so only a step's last token can."""
    if not params.stop:
        return draft
    longest_stop_bytes = max(len(stop.encode(errors="replace")) for stop in params.stop)
    tail = list(written[-_SPARE_TOKENS - longest_stop_bytes :])

    def text_with(length: int) -> str:
        return str(tokenizer.decode(tail + draft[:length], skip_special_tokens=params.skip_special_tokens))

    before = text_with(0)
    # vLLM holds text back while its last character is incomplete, so it may not have searched any of the tail yet.
    searched_len = 0 if before.endswith(_INCOMPLETE) else len(before)

    def completes_one(length: int) -> bool:
        text = text_with(length)
        return any(stop in text[max(0, searched_len - len(stop) + 1) :] for stop in params.stop)

    if not completes_one(len(draft)):
        return draft
    return draft[: next(length for length in range(len(draft)) if completes_one(length + 1))]
