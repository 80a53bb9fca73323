"""One model request, whatever its API."""

import re
from array import array
from dataclasses import dataclass
from typing import Any

from agspec_proto.chat.results import has_file, has_numbered_lines
from agspec_proto.chat.turns import Turn, conversations_of, list_at, string_at, text_of, tool_names

_CONTENT = {"messages", "input", "prompt", "token_ids"}
_NEVER_IN_A_PROMPT = {"metadata", "prompt_cache_key", "request_id", "session_id", "user", "vllm_xargs"}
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
    """The messages, as they were sent."""
    options: dict[str, Any]
    """What else a chat template may show, such as the tools. Also the prediction, as its session holds that."""
    prediction: str = ""
    """OpenAI's Predicted Output."""

    @classmethod
    def of(cls, body: dict[str, Any]) -> "Request":
        """MessageError, TypeError or OverflowError: it is no valid request."""
        prompt = body.get("prompt") or body.get("token_ids") or []
        prompts = [] if isinstance(prompt, dict) else [prompt] if isinstance(prompt, str) else prompt
        prompts = [prompts] if prompts and isinstance(prompts[0], int) else prompts
        samples = (body.get("sampling_params") or body).get("n")
        items = body.get("messages") or body.get("input") or []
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
            items if isinstance(items, list) else [items],
            {
                key: value
                for key, value in body.items()
                if key not in _CONTENT | _NEVER_IN_A_PROMPT and not isinstance(value, int | float)
            },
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
