"""Fills in how much of a Predicted Output a chat completion used, as OpenAI's API does."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence

from agspec_adapters.failures import Failures
from agspec_adapters.http.asgi import Message
from agspec_proto.chat.replies import ReplyReader

Encode = Callable[[str], Sequence[int]]

_MAX_COMPARED_TOKENS = 1 << 16  # Only this much of a prediction is compared, which bounds the memory.


class PredictionUsage:
    """Follows one response's ASGI messages. vLLM sends a whole body, or whole events, in each message."""

    def __init__(self, prediction: str, encode: Encode, failures: Failures) -> None:
        self._prediction = prediction
        self._encode = encode
        self._failures = failures
        self._start: Message | None = None
        self._reply = ReplyReader()
        self._is_followed = True

    def takes(self, message: Message) -> bool:
        """Returns whether `message` must go through `filled`. No message of a failed response does."""
        self._is_followed = self._is_followed and message.get("status", 200) == 200
        return self._is_followed

    def filled(self, message: Message) -> list[Message]:
        """Returns the messages to send in place of `message`."""
        if any(name == b"content-length" for name, _ in message.get("headers", ())):
            self._start = message  # The headers wait for the body, whose length will change.
            return []
        body = message.get("body", b"")
        is_last = not message.get("more_body")
        with self._failures.guarded("prediction not counted"):
            is_whole = body.startswith(b"{")
            self._reply.feed(body, is_last=is_whole)
            if b'"completion_tokens"' in body:
                parts = [body] if is_whole else body.splitlines(keepends=True)
                message = {**message, "body": b"".join(map(self._with_counts, parts))}
        start = self._start
        self._start = None
        if start is None:
            return [message]
        headers = [each for each in start["headers"] if each[0] != b"content-length"]
        if is_last:
            headers.append((b"content-length", b"%d" % len(message.get("body", b""))))
        return [{**start, "headers": headers}, message]

    def _with_counts(self, part: bytes) -> bytes:
        """Returns a whole body, or a line of a stream, with the prediction's counts in its usage.

        In a stream only the last event gets the counts, although with `continuous_usage_stats` each has a usage.
        """
        head, brace, rest = part.partition(b"{")
        event = json.loads(brace + rest) if brace else {}
        if not event.get("usage") or (head and event.get("choices")):
            return part
        predicted = self._encode(self._prediction)
        replies = self._reply.replies().values()
        accepted = sum(_common_length(predicted[:_MAX_COMPARED_TOKENS], self._encode(each.text)) for each in replies)
        event["usage"]["completion_tokens_details"] = (event["usage"].get("completion_tokens_details") or {}) | {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": len(replies) * len(predicted) - accepted,
        }
        return head + json.dumps(event).encode() + part[len(part.rstrip()) :]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of the longest common subsequence.

    This is Hyyrö's bit-parallel method, since difflib takes minutes on a large file.
    """
    places: defaultdict[int, int] = defaultdict(int)
    for place, token in enumerate(first):
        places[token] |= 1 << place
    all_places = (1 << len(first)) - 1
    unmatched = all_places
    for token in second:
        matches = unmatched & places[token]
        unmatched = ((unmatched + matches) | (unmatched - matches)) & all_places
    return len(first) - unmatched.bit_count()
