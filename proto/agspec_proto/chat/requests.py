"""One model request, whatever its API."""

from array import array
from dataclasses import dataclass
from typing import Any

from agspec_proto.chat.results import has_numbered_lines
from agspec_proto.chat.turns import Turn, conversations_of, string_at, text_of, tool_names

PREDICTION_PATH = "<prediction>"
"""A prediction is indexed as a file with this name."""
_CONTENT_KEYS = ("prompt", "token_ids", "messages", "input")
_BOOKKEEPING_KEYS = {"kv_transfer_params", "metadata", "prompt_cache_key", "request_id", "session_id", "user"}


@dataclass(frozen=True)
class Request:
    conversations: list[list[Turn]]
    prompts: list[bytes]
    """In place of conversations: text as UTF-8, or token ids as 32-bit words."""
    has_token_ids: bool
    tools: list[str]
    samples: int
    previous_response: str
    items: list[Any]
    """The messages or the prompts, as they were sent."""
    options: dict[str, Any]
    """Every other field that could bring text to the model or to a session, such as the tools and the prediction."""
    prediction: str = ""
    """OpenAI's Predicted Output."""

    @classmethod
    def of(cls, body: dict[str, Any]) -> "Request":
        """MessageError, TypeError or OverflowError: it is no valid request."""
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
        return cls(
            [] if prompts else conversations_of(body),
            [
                each.encode(errors="replace") if isinstance(each, str) else array("I", each).tobytes()
                for each in prompts
            ],
            bool(prompts) and not isinstance(prompts[0], str),
            tool_names(body),
            samples if isinstance(samples, int) and samples > 0 else 1,
            string_at(body, "previous_response_id"),
            items,
            options,
            text_of(prediction.get("content")) if isinstance(prediction := body.get("prediction"), dict) else "",
        )

    @property
    def has_files(self) -> bool:
        """Whether a user's turn shows a file with line numbers, which the sidecar can take off before it is copied."""
        turns = (turn for turns in self.conversations for turn in turns)
        return any(turn.role == "user" and has_numbered_lines(turn.text) for turn in turns)

    @property
    def is_single_first_call(self) -> bool:
        has_replies = any(turn.role == "assistant" for turns in self.conversations for turn in turns)
        return (
            not (has_replies or self.previous_response) and self.samples * len(self.conversations or self.prompts) == 1
        )


def _inputs_among(fields: dict[str, Any], *left_out: str) -> dict[str, Any]:
    """A field that we do not know counts as an input. A number holds no text, and often changes between calls."""
    return {
        key: value
        for key, value in fields.items()
        if key not in left_out and key not in _BOOKKEEPING_KEYS and not isinstance(value, int | float | None)
    }
