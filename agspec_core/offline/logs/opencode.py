"""Reads the files that `opencode export` writes."""

from typing import Any

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import Turn, call_of, list_at, string_at
from agspec_proto.files.json_data import field

_BOOKKEEPING = ("step-start", "step-finish", "snapshot", "patch", "file", "agent", "retry", "compaction")


def takes(entry: dict[str, Any]) -> bool:
    return any(string_at(message, "info", "role") for message in list_at(entry, "messages")[:1])


def parse(entry: Any, name: str) -> list[Trajectory]:
    conversation = Conversation(string_at(entry, "info", "id") or name)
    for message in entry["messages"]:
        role = field(field(message, "info", dict), "role", str)
        conversation.model = conversation.model or string_at(message, "info", "modelID")
        turn = Turn(role)
        results: list[Turn] = []
        # One message may hold several calls of the model.
        for part in [*field(message, "parts", list), {"type": "step-finish"}]:
            match field(part, "type", str):
                case "text":
                    turn.text += string_at(part, "text")
                case "reasoning":
                    turn.reasoning += string_at(part, "text")
                case "tool":
                    id = string_at(part, "callID")
                    state = field(part, "state", dict)
                    turn.calls.append(call_of(id, part.get("tool"), state.get("input")))
                    error = string_at(state, "error")
                    results.append(Turn("tool", error or string_at(state, "output"), answers=id, failed=bool(error)))
                case "step-finish" if turn != Turn(role):
                    for each in (turn, *results):
                        conversation.add(each)
                    turn = Turn(role)
                    results = []
                case kind if kind not in _BOOKKEEPING:
                    conversation.unread.append(string_at(part, "type"))
    return [conversation.finish()]
