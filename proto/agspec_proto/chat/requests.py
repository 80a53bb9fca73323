"""One model request, whatever its API."""

from array import array
from dataclasses import dataclass
from typing import Any

from agspec_proto.chat import proofs
from agspec_proto.chat.proofs import PromptEnd, Proofs, proof
from agspec_proto.chat.replies import ReplyReader
from agspec_proto.chat.turns import Turn, conversations_of, string_at, tool_names, turns_in

_MAX_FOLLOWED = 64  # Conversations or choices of one request.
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

    def claimed(self, caller: str, ends: list[PromptEnd]) -> Proofs:
        """`ends` matters only to a request with `prompts`."""
        if self.previous_response:
            return Proofs([proof(caller, "response", self.previous_response)], [], [])
        found = Proofs([], [], [])
        for text in self.prompts[:_MAX_FOLLOWED]:
            found.by_text.extend(proofs.claimed_by_prompt(caller, text, ends))
        found.by_whole.extend(proof(each) for each in found.by_text)
        for turns in self.conversations[:_MAX_FOLLOWED]:
            if replies := [number for number, turn in enumerate(turns) if turn.role == "assistant"]:
                found.by_id.extend(proofs.claimed_by_id(caller, turns))
                found.by_text.extend(proofs.by_text(caller, turns[: replies[-1]], turns[replies[-1]]))
                if len(self.conversations) == 1:
                    found.by_whole.append(proofs.by_whole(caller, self._before_last_reply(), turns[replies[-1]]))
        return found

    def marks(self, caller: str) -> tuple[list[bytes], list[bytes]]:
        """The `marks` and `earlier_marks` of ClaimSessionRequest. The second of each is the task alone."""
        turns = self.conversations[0] if self.conversations else []
        replies = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
        if not replies:
            return [], []
        task = proof(caller, "task", proofs.task_of(turns))
        now, earlier = (proof(caller, "turn", turn.text) for turn in (turns[-1], turns[replies[-1] - 1]))
        return [now, task], [earlier, task]

    def offered(self, caller: str, response: ReplyReader) -> tuple[Proofs, list[PromptEnd]]:
        """For all the choices together: the one client got them all, and only one request may inherit the session."""
        found, ends, replies = Proofs([], [], []), [], response.replies()
        # Of several choices, or of a stored conversation, the next request carries only a part.
        is_whole = len(replies) == len(self.conversations or self.prompts) == 1 and not self.previous_response
        if proofs.random_part(response.id):
            found.by_id.append(proof(caller, "response", response.id))
        for index, reply in list(replies.items())[:_MAX_FOLLOWED]:
            number = min(index // self.samples, len(self.conversations or self.prompts) - 1)
            if not self.prompts:
                found.by_id.extend(proofs.offered_by_id(caller, reply))
                found.by_text.extend(proofs.by_text(caller, self.conversations[number], reply))
                if is_whole:
                    found.by_whole.append(proofs.by_whole(caller, [self.options, self.items], reply))
            elif (
                written := array("I", response.token_ids(index)).tobytes()
                if self.has_token_ids
                else reply.text.encode()
            ):
                found.by_text.append(proof(caller, text := self.prompts[number] + written))
                ends.append(proofs.prompt_end(text, len(text)))
                if is_whole and not self.options.get("suffix"):
                    found.by_whole.append(proof(found.by_text[-1]))
        return found, ends

    def _before_last_reply(self) -> object:
        """The request that this one goes on from, if its client has changed nothing."""
        items = list(self.items)
        for is_reply in (False, True):
            while items and _is_reply(items[-1]) == is_reply:
                items.pop()
        return [self.options, items]


def _is_reply(item: Any) -> bool:
    return isinstance(item, dict) and any(turn.role == "assistant" for turn in turns_in(item))
