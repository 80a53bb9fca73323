"""Reads Codex's rollout files, which hold the items of the Responses API."""

from typing import Any

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import string_at, turns_in


class Entries:
    def __init__(self, name: str) -> None:
        self._conversation = Conversation(name)
        self._is_replying = False

    def takes(self, entry: Any) -> bool:
        """Returns whether a log's JSON entry is in Codex's format."""
        return bool(string_at(entry, "type")) and "payload" in entry

    def add(self, entry: Any) -> None:
        """`event_msg` entries are ignored, since they only repeat the items for the screen."""
        payload = entry["payload"]
        if entry["type"] == "turn_context":
            self._conversation.model = self._conversation.model or string_at(payload, "model")
            self._is_replying = False
        elif entry["type"] == "compacted":
            self._conversation.restart()
            self._is_replying = False
        elif entry["type"] == "response_item":
            for turn in turns_in(payload):
                if turn.role == "assistant" and self._is_replying:
                    self._conversation.continue_reply(turn)
                else:
                    self._conversation.add(turn)
                if turn.role:
                    self._is_replying = turn.role == "assistant"

    def finish(self) -> list[Trajectory]:
        return [self._conversation.finish()]
