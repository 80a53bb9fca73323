"""One model request, whatever its API."""

from array import array
from dataclasses import dataclass
from typing import Any

from agspec_proto.chat.turns import Turn, conversations_of, string_at, tool_names

_CONTENT = {"messages", "input", "prompt", "token_ids"}
_NEVER_IN_A_PROMPT = {"metadata", "prompt_cache_key", "request_id", "session_id", "user", "vllm_xargs"}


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
    """What else a chat template may show, such as the tools."""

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
        )

    @property
    def is_single_first_call(self) -> bool:
        has_replies = any(turn.role == "assistant" for turns in self.conversations for turn in turns)
        return (
            not (has_replies or self.previous_response) and self.samples * len(self.conversations or self.prompts) == 1
        )
