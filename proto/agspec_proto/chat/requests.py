"""One model request, whatever its API."""

import re
from array import array
from dataclasses import dataclass
from typing import Any

from agspec_proto.chat.results import has_file, has_numbered_lines
from agspec_proto.chat.turns import Turn, conversations_of, list_at, string_at, text_of, tool_names

_CONTENT_KEYS = ("prompt", "token_ids", "messages", "input")
_BOOKKEEPING_KEYS = {"kv_transfer_params", "metadata", "prompt_cache_key", "request_id", "session_id", "user"}
_EDITS = re.compile(r"edit|replace|patch|diff|change|hunk|chunk|command|cmd|keystroke|^(old|new)", re.IGNORECASE)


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
        """Whether a user's turn shows one that the model would spell otherwise than the prompt does."""
        finds = has_file if self.tools or self.writes_json else has_numbered_lines
        return any(turn.role == "user" and finds(turn.text) for turns in self.conversations for turn in turns)

    @property
    def writes_json(self) -> bool:
        """Whether it asks for a reply in JSON, or offers a tool whose edits are a list or an object, which even a
        model with raw tool calls writes as JSON.
        """
        kinds = string_at(self.options, "response_format", "type"), string_at(self.options, "text", "format", "type")
        constraints = self.options.get("structured_outputs")
        if any(kind.startswith("json") for kind in kinds) or (
            isinstance(constraints, dict) and constraints.get("json")
        ):
            return True
        return any(_nests_edits(tool, "") for tool in list_at(self.options, "tools"))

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


def _nests_edits(schema: Any, name: str, depth: int = 0) -> bool:
    """`depth` counts the lists and objects that it stands in. A call's arguments are the first."""
    if not isinstance(schema, dict):
        return isinstance(schema, list) and any(_nests_edits(each, name, depth) for each in schema)
    kind, properties = str(schema.get("type")), schema.get("properties")
    if depth + ("array" in kind or "object" in kind) > 1 and _EDITS.search(name):
        return True
    if isinstance(properties, dict):
        return any(_nests_edits(each, key, depth + 1) for key, each in properties.items())
    return any(_nests_edits(each, name, depth) for each in schema.values())
