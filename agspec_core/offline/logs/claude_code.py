"""Reads Claude Code's session files and `stream-json` output, and Qwen Code's files, which hold Gemini's messages."""

from typing import Any

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import list_at, string_at, turns_in, turns_of

_OWN_KEYS = {"sessionId", "session_id", "leafUuid", "messageId", "parentUuid"}


class Entries:
    def __init__(self, name: str) -> None:
        self._conversation = Conversation(name)
        self._seen: set[tuple[str, int]] = set()
        self._last_replies: dict[str, str] = {}  # Each role maps to the id of its last message.
        self._sub_agents: dict[str, list[Any]] = {}  # A sub-agent's records wait under its id until it answers.

    def takes(self, entry: Any) -> bool:
        """Returns whether the record is in this format. After the first, any type is, as releases keep adding types."""
        return (
            bool(string_at(entry, "type"))
            and "role" not in entry
            and bool(self._seen or self._sub_agents or _OWN_KEYS & entry.keys())
        )

    def add(self, entry: Any) -> None:
        """Sub-agents that run at once have their records mixed, so each one's are kept together until it answers."""
        agent = string_at(entry, "parent_tool_use_id") or (entry.get("isSidechain") and string_at(entry, "agentId"))
        if agent:
            self._sub_agents.setdefault(agent, []).append(entry)
        else:
            self._read(entry)

    def finish(self) -> list[Trajectory]:
        for agent in list(self._sub_agents):
            self._read_sub_agent(agent)
        return [self._conversation.finish()]

    def _read_sub_agent(self, agent: str) -> None:
        if agent in self._sub_agents:
            self._conversation.restart(role="sub-agent")
            for entry in self._sub_agents.pop(agent):
                self._read(entry)

    def _read(self, entry: Any) -> None:
        uuid = string_at(entry, "uuid")
        message = entry.get("message")
        key = uuid, hash(str(list_at(message, "parts")))  # Qwen Code may spread a message over records of one uuid.
        is_repeat = uuid and key in self._seen
        self._seen.add(key)
        role = "sub-agent" if entry.get("isSidechain") or entry.get("parent_tool_use_id") else "main"
        if entry.get("subtype") == "compact_boundary" or (role == "sub-agent" and entry.get("parentUuid", "") is None):
            self._conversation.restart(role=role)
        elif history := list_at(entry.get("systemPayload"), "compressedHistory"):
            self._conversation.restart(turns_of(history), role)
        model = string_at(message, "model") or string_at(entry, "model")
        id = string_at(message, "id")
        if not id and entry["type"] == "assistant":
            id = uuid
        if is_repeat or model == "<synthetic>":  # Claude Code logs its own notices under this model's name.
            return
        if entry["type"] not in ("user", "assistant", "tool_result"):
            if entry["type"] != "system" and isinstance(message, dict):
                self._conversation.unread.append(string_at(entry, "type"))
            return
        self._conversation.model = self._conversation.model or model
        for turn in turns_in(message, entry["type"]):
            if turn.role == "tool" and role == "main":
                self._read_sub_agent(turn.answers)
            # Each part of a reply is a record of its own.
            if turn.role == "assistant" and id and self._last_replies.get(role) == id:
                self._conversation.continue_reply(turn, role)
            else:
                self._conversation.add(turn, role, id)
        if id:
            self._last_replies[role] = id
