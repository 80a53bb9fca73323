"""Whole conversations: lists of messages, the rows of data sets, mini-swe-agent and Cline."""

from typing import Any

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.logs.requests import request_in
from agspec_core.offline.logs.sameness import wording
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import Turn, decoded, list_at, string_at, text_of, turns_of

_LIST_KEYS = ("messages", "conversations", "conversation", "trajectory", "input", "chat", "turns", "prompt")
_TEXT_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response"))
_SPEAKERS = {
    **dict.fromkeys(("gpt", "ai", "model", "bot", "agent", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "environment", "function_response", "tool_response"), "tool"),
    "human": "user",
}


class Rows:
    """A row that only extends an earlier one goes on in its session, as the requests of one conversation do."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._conversations: list[Conversation] = []
        self._by_end: dict[int, tuple[Conversation, int]] = {}  # With how many turns followed that row's last reply.

    def takes(self, entry: Any) -> bool:
        return isinstance(entry, dict) and _messages_of(request_in(entry) or entry) is not None

    def add(self, entry: Any) -> None:
        entry = request_in(entry) or entry
        messages = [usual(each) for message in _messages_of(entry) or () for each in (*_malformed(message), message)]
        system = [Turn("system", text_of(entry[key])) for key in ("system", "instructions") if entry.get(key)]
        turns = system + [turn for turn in turns_of(messages) if turn.role != "exit"]  # mini-swe-agent's closing entry.
        ends = _ends(turns)
        last = max(ends)
        conversation, start = None, 0
        for end, key in reversed(ends.items()):
            # The same whole conversation twice is two runs. The same request twice is a retry.
            if key in self._by_end and (end < last or self._by_end[key][1]):
                conversation, known = self._by_end.pop(key)
                start = min([end + known, *(each - 1 for each in ends if each > end)])
                break
        if conversation is None:
            names = (string_at(entry, key) for key in ("instance_id", "id"))
            name = next(filter(None, names), f"{self._name}#{len(self._conversations) + 1}")
            self._conversations.append(conversation := Conversation(name, _model(entry, messages)))
        for turn in turns[start:]:
            conversation.add(turn)
        self._by_end[ends[last]] = conversation, len(turns) - last

    def finish(self) -> list[Trajectory]:
        return [conversation.finish() for conversation in self._conversations]


class Messages:
    """Bare messages, which form one session."""

    def __init__(self, name: str) -> None:
        self._rows = Rows(name)
        self._messages: list[Any] = []

    def takes(self, entry: Any) -> bool:
        return _is_message(entry) or bool(self._messages and string_at(entry, "type"))

    def add(self, entry: Any) -> None:
        turns_of([usual(entry)])  # So that a mistake is reported with its line.
        self._messages.append(entry)

    def finish(self) -> list[Trajectory]:
        self._rows.add({"messages": self._messages})
        return self._rows.finish()


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(map(_is_message, value[:1]))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or ("from" in item and "value" in item))


def _messages_of(entry: dict[str, Any]) -> list[Any] | None:
    for key in (*_LIST_KEYS, *entry):
        found = decoded(entry.get(key)) if key in _LIST_KEYS else entry[key]  # Parquet often holds JSON as text.
        if isinstance(found, list) and (key == "messages" or any(map(_is_message, found[:2]))):
            replies = list_at(entry, "completion") or list_at(entry, "chosen") if key == "prompt" else []
            return [*found, *replies]
    for asked, answered in _TEXT_PAIRS:
        if string_at(entry, asked) and string_at(entry, answered):
            question = "\n".join(filter(None, [entry[asked], string_at(entry, "input")]))
            return [{"role": "user", "content": question}, {"role": "assistant", "content": entry[answered]}]
    return None


def usual(message: Any) -> Any:
    """ShareGPT and others have their own names for a message's fields and speakers."""
    if not _is_message(message):
        return message
    role = string_at(message, "role") or string_at(message, "from")
    content = next(filter(None, map(message.get, ("content", "value", "text", "system_prompt"))), None)
    content = list_at(message, "parts") or content  # Beside parts, the content is only their text.
    calls = decoded(message.get("tool_calls")) or list_at(message.get("additional_kwargs"), "tool_calls")
    return message | {"role": _SPEAKERS.get(role, role), "content": content, "tool_calls": calls}


def _malformed(message: Any) -> list[Any]:
    """mini-swe-agent keeps a reply that it could not parse only in its complaint about it."""
    if string_at(message, "role") != "user" or not isinstance(extra := message.get("extra"), dict):
        return []
    response = decoded(extra.get("response"))
    if items := list_at(response, "output"):
        return [{"object": "response", "output": items}]
    for choice in list_at(response, "choices")[:1]:
        if isinstance(choice, dict) and isinstance(choice.get("message"), dict):
            return [choice["message"] | {"role": "assistant"}]
    # Failing JSON, it keeps Python's repr of the response. That call counts, with a part that is not understood.
    content = extra.get("model_response") or (response and [{"type": "extra.response"}])
    return [{"role": "assistant", "content": content}] if content else []


def _ends(turns: list[Turn]) -> dict[int, int]:
    """By the number of turns up to each reply, a hash of the task and the replies so far. Clients rewrite the rest."""
    key = hash(next((turn.text.strip() for turn in turns if turn.role == "user"), ""))
    ends = {0: key}
    for number, turn in enumerate(turns, 1):
        if turn.role == "assistant":
            key = hash((key, wording(turn)))
            ends[number] = key
    return ends


def _model(entry: Any, messages: list[Any]) -> str:
    names = (
        *(string_at(entry, key) for key in ("model", "model_name")),
        string_at(entry, "info", "config", "model", "model_name"),
        *(string_at(message, "modelInfo", "modelId") for message in messages[:4]),
    )
    return next(filter(None, names), "")
