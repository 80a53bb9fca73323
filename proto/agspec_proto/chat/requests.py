"""Gives one view of a model request, whatever its API."""

from array import array
from dataclasses import dataclass
from typing import Any

from agspec_proto.chat.results import has_numbered_lines
from agspec_proto.chat.turns import Turn, conversations_of, string_at, text_of, tool_names

PREDICTION_PATH = "<prediction>"
"""The text of OpenAI's Predicted Output is indexed as a file with this name."""
_CONTENT_KEYS = ("prompt", "token_ids", "messages", "input")
_BOOKKEEPING_KEYS = {"kv_transfer_params", "metadata", "prompt_cache_key", "request_id", "session_id", "user"}


@dataclass(frozen=True)
class Request:
    conversations: list[list[Turn]]
    prompts: list[bytes]
    """A request without conversations has plain prompts: text as UTF-8, or token ids as 32-bit words."""
    has_token_ids: bool
    tools: list[str]
    samples: int
    previous_response: str
    items: list[Any]
    """These are the messages or the prompts, as they were sent."""
    options: dict[str, Any]
    """These are all other fields that could bring text to the model or the sidecar, such as `tools`."""
    prediction: str = ""
    """The prediction is the text of OpenAI's Predicted Output."""

    @classmethod
    def of(cls, body: dict[str, Any]) -> "Request":
        """Returns the request in `body`. Raises MessageError, TypeError or OverflowError if the body is not valid."""
        # In the Responses API, `prompt` is an object that names a template.
        content_key = next((key for key in _CONTENT_KEYS if isinstance(body.get(key) or None, str | list)), "")
        content = body[content_key] if content_key else []
        is_single = isinstance(content, str) or (content and isinstance(content[0], int))
        items = [content] if is_single else content
        prompts = items if content_key in ("prompt", "token_ids") else []
        sampling = body.get("sampling_params") or {}
        samples = (sampling or body).get("n")
        options = _inputs_among(body, content_key, "sampling_params")
        if sampling:
            options["sampling_params"] = _inputs_among(sampling)
        prediction = body.get("prediction")
        return cls(
            conversations=[] if prompts else conversations_of(body),
            prompts=[_as_bytes(prompt) for prompt in prompts],
            has_token_ids=bool(prompts) and not isinstance(prompts[0], str),
            tools=tool_names(body),
            samples=samples if isinstance(samples, int) and samples > 0 else 1,
            previous_response=string_at(body, "previous_response_id"),
            items=items,
            options=options,
            prediction=text_of(prediction.get("content")) if isinstance(prediction, dict) else "",
        )

    @property
    def has_files(self) -> bool:
        """Returns whether a user's turn shows a file with line numbers, which the sidecar can strip for copying."""
        turns = (turn for turns in self.conversations for turn in turns)
        return any(turn.role == "user" and has_numbered_lines(turn.text) for turn in turns)

    @property
    def is_single_first_call(self) -> bool:
        """Returns whether the request follows no earlier reply, and asks for exactly one."""
        has_replies = any(turn.role == "assistant" for turns in self.conversations for turn in turns)
        if has_replies or self.previous_response:
            return False
        return self.samples * len(self.conversations or self.prompts) == 1


def _as_bytes(prompt: Any) -> bytes:
    return prompt.encode(errors="replace") if isinstance(prompt, str) else array("I", prompt).tobytes()


def _inputs_among(fields: dict[str, Any], *left_out: str) -> dict[str, Any]:
    """Returns the fields that count as inputs, which include every field that we do not know.

    Numbers are left out, since they hold no text and often change between calls.
    """
    return {
        key: value
        for key, value in fields.items()
        if key not in left_out and key not in _BOOKKEEPING_KEYS and not isinstance(value, int | float | None)
    }
