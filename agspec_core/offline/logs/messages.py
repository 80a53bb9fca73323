"""Reads whole conversations: lists of messages, the rows of data sets, and the logs of mini-swe-agent and Cline."""

from typing import Any, NamedTuple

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


class _RowEnd(NamedTuple):
    conversation: Conversation
    turns_after_reply: int
    """This many of the row's turns follow its last reply."""


class Rows:
    """Reads log entries that each hold a conversation. A row that only extends an earlier one joins its session."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._conversations: list[Conversation] = []
        self._by_end: dict[int, _RowEnd] = {}  # The key is the hash that `_ends` gives for a row's last reply.

    def takes(self, entry: Any) -> bool:
        """Returns whether `add` can read this entry."""
        return isinstance(entry, dict) and _messages_of(request_in(entry) or entry) is not None

    def add(self, entry: Any) -> None:
        entry = request_in(entry) or entry
        messages = [usual(each) for message in _messages_of(entry) or () for each in (*_malformed(message), message)]
        system = [Turn("system", text_of(entry[key])) for key in ("system", "instructions") if entry.get(key)]
        # mini-swe-agent closes its log with an entry of the role `exit`.
        turns = system + [turn for turn in turns_of(messages) if turn.role != "exit"]
        ends = _ends(turns)
        last = max(ends)
        conversation = None
        start = 0
        for end, key in reversed(ends.items()):
            # The same whole conversation twice is two runs. The same request twice is a retry.
            if key in self._by_end and (end < last or self._by_end[key].turns_after_reply):
                conversation, known = self._by_end.pop(key)
                start = min([end + known, *(each - 1 for each in ends if each > end)])
                break
        if conversation is None:
            names = (string_at(entry, key) for key in ("instance_id", "id"))
            name = next(filter(None, names), f"{self._name}#{len(self._conversations) + 1}")
            conversation = Conversation(name, _model(entry, messages))
            self._conversations.append(conversation)
        for turn in turns[start:]:
            conversation.add(turn)
        self._by_end[ends[last]] = _RowEnd(conversation, len(turns) - last)

    def finish(self) -> list[Trajectory]:
        return [conversation.finish() for conversation in self._conversations]


class Messages:
    """The bare messages of a file form one session."""

    def __init__(self, name: str) -> None:
        self._rows = Rows(name)
        self._messages: list[Any] = []

    def takes(self, entry: Any) -> bool:
        return _is_message(entry) or bool(self._messages and string_at(entry, "type"))

    def add(self, entry: Any) -> None:
        turns_of([usual(entry)])  # The input is parsed early, to report a mistake with its line.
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
    """Returns the message with the usual names for its fields and speaker. ShareGPT and others have their own."""
    if not _is_message(message):
        return message
    role = string_at(message, "role") or string_at(message, "from")
    content = next(filter(None, map(message.get, ("content", "value", "text", "system_prompt"))), None)
    content = list_at(message, "parts") or content  # If a message has parts, its content is only their text.
    calls = decoded(message.get("tool_calls")) or list_at(message.get("additional_kwargs"), "tool_calls")
    return message | {"role": _SPEAKERS.get(role, role), "content": content, "tool_calls": calls}


def _malformed(message: Any) -> list[Any]:
    """Returns any reply that mini-swe-agent could not parse. Such a reply is logged only in the complaint about it."""
    if string_at(message, "role") != "user":
        return []
    extra = message.get("extra")
    if not isinstance(extra, dict):
        return []
    response = decoded(extra.get("response"))
    if items := list_at(response, "output"):
        return [{"object": "response", "output": items}]
    for choice in list_at(response, "choices")[:1]:
        if isinstance(choice, dict) and isinstance(choice.get("message"), dict):
            return [choice["message"] | {"role": "assistant"}]
    # Failing JSON, mini-swe-agent keeps the response's repr. The reply still counts, and is listed as not understood.
    content = extra.get("model_response") or (response and [{"type": "extra.response"}])
    return [{"role": "assistant", "content": content}] if content else []


def _ends(turns: list[Turn]) -> dict[int, int]:
    """Returns a hash of the task and the replies so far, by the number of turns up to each reply.

    The other turns are not hashed, since clients rewrite them.
    """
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
