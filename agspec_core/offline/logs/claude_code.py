"""Claude Code's session files, and its `stream-json` output."""

from typing import Any

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import string_at, turns_in

_OWN_KEYS = {"sessionId", "session_id", "leafUuid", "messageId", "parentUuid"}


class Entries:
    def __init__(self, name: str) -> None:
        self._conversation = Conversation(name)
        self._seen: set[str] = set()
        self._last_replies: dict[str, str] = {}  # By role, the message's id.

    def takes(self, entry: Any) -> bool:
        """Releases keep adding kinds of bookkeeping, so after its first record it takes any kind."""
        return bool(string_at(entry, "type")) and "role" not in entry and bool(self._seen or _OWN_KEYS & entry.keys())

    def add(self, entry: Any) -> None:
        uuid, message = string_at(entry, "uuid"), entry.get("message")
        is_repeat = uuid and uuid in self._seen
        self._seen.add(uuid)
        role = "sub-agent" if entry.get("isSidechain") or entry.get("parent_tool_use_id") else "main"
        if entry.get("subtype") == "compact_boundary" or (role == "sub-agent" and entry.get("parentUuid", "") is None):
            self._conversation.resend([], 0, role)
        model, id = string_at(message, "model"), string_at(message, "id")
        if is_repeat or entry["type"] not in ("user", "assistant") or model == "<synthetic>":  # Its own notices.
            return
        self._conversation.model = self._conversation.model or model
        for turn in turns_in(message, entry["type"]):
            # Each part of a reply is a record of its own.
            if turn.role == "assistant" and id and self._last_replies.get(role) == id:
                self._conversation.continue_reply(turn, role)
            else:
                self._conversation.add(turn, role, id)
        if id:
            self._last_replies[role] = id

    def finish(self) -> list[Trajectory]:
        return [self._conversation.finish()]
