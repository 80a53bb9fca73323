"""Reads Gemini CLI's and early Qwen Code's sessions. A file is one object, or a header and a line for each change."""

from typing import Any

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import Turn, call_of, list_at, string_at, turns_in
from agspec_proto.files.json_data import field

_MODELS = ("gemini", "qwen")
_NOTICES = ("info", "warning", "error")


class Records:
    def __init__(self, name: str) -> None:
        self._name = name
        self._sessions: dict[str, dict[object, Any]] = {}  # Each session holds its messages by their ids.
        self._messages: dict[object, Any] = {}

    def takes(self, entry: Any) -> bool:
        """Returns whether the log entry is in this format."""
        if not isinstance(entry, dict):
            return False
        return _is_header(entry) or bool(self._sessions and {"type", "$set", "$rewindTo"} & entry.keys())

    def add(self, entry: Any) -> None:
        """A message is logged again as it grows. Rewinds are ignored, since the model did decode the rewound text."""
        if _is_header(entry):
            self._messages = self._sessions.setdefault(string_at(entry, "sessionId") or self._name, {})
        messages = [entry] if "type" in entry else field(entry, "messages", list, [])
        for message in messages:
            _turns(message)  # The input is parsed early, to report a mistake with its line.
            self._messages[string_at(message, "id") or object()] = message
        for message in list_at(entry.get("$set"), "messages"):  # `$set` repeats the history, with old results masked.
            self._messages.setdefault(string_at(message, "id") or object(), message)

    def finish(self) -> list[Trajectory]:
        return [_session(name, list(messages.values())) for name, messages in self._sessions.items()]


def _is_header(entry: dict[str, Any]) -> bool:
    has_replies = any(string_at(message, "type") in _MODELS for message in list_at(entry, "messages"))
    return has_replies or ("sessionId" in entry and "projectHash" in entry)


def _session(name: str, messages: list[Any]) -> Trajectory:
    conversation = Conversation(name)
    answered: set[str] = set()
    for message in messages:
        turns = _turns(message)
        conversation.model = conversation.model or string_at(message, "model")
        # A message that the program wrote in the model's name, such as history that it kept, has only bare parts.
        is_context = isinstance(message.get("content"), list) and not any(
            map(message.get, ("model", "tokens", "thoughts", "toolCalls"))
        )
        for turn in turns:
            if turn.role == "assistant":
                answered.clear()
            if turn.answers and turn.answers in answered:  # A tool's result is logged twice under its call's id.
                continue
            answered.add(turn.answers)
            if is_context:
                conversation.add_context(turn)
            else:
                conversation.add(turn, id=string_at(message, "id"))
    return conversation.finish()


def _turns(message: Any) -> list[Turn]:
    kind = field(message, "type", str)
    if kind == "user":
        return list(turns_in({"content": message.get("content")}, "user"))
    if kind not in _MODELS:
        return [] if kind in _NOTICES else [Turn("", unread=[string_at(message, "type")])]
    reply = Turn("assistant").join(*turns_in({"content": message.get("content")}, "assistant"))
    thoughts = field(message, "thoughts", list, [])
    texts = (string_at(each, key) for each in thoughts for key in ("subject", "description"))
    reply.reasoning = "\n".join(filter(None, texts)) or reply.reasoning
    calls = field(message, "toolCalls", list, [])
    reply.calls = [
        call_of(string_at(each, "id"), field(each, "name", str), each.get("args")) for each in calls
    ] or reply.calls
    results = ({"content": each["result"], "tool_call_id": each.get("id")} for each in calls if each.get("result"))
    return [reply, *(turn for result in results for turn in turns_in(result, "tool"))]
