"""The pi coding agent's session files. Entries form a tree, and the replies on every branch count."""

from dataclasses import dataclass
from typing import Any

from agspec_core.offline.logs.conversation import ROLES, Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import Turn, string_at, turns_in
from agspec_proto.files.json_data import field


@dataclass(frozen=True)
class _Node:
    id: str
    parent: "_Node | None"
    turns: list[Turn]
    first_kept: str | None
    """For a compaction: where the turns that follow its summary begin."""


class Entries:
    def __init__(self, name: str) -> None:
        self._name = name
        self._conversations: list[Conversation] = []
        self._nodes: dict[str, _Node] = {}
        self._last: _Node | None = None

    def takes(self, entry: Any) -> bool:
        kind = string_at(entry, "type")
        is_own = (kind == "session" and "cwd" in entry) or (kind == "message" and string_at(entry, "message", "role"))
        return bool(is_own or (kind and self._conversations))

    def add(self, entry: Any) -> None:
        if entry["type"] == "session" or not self._conversations:
            self._conversations.append(Conversation(string_at(entry, "id") or self._name))
            self._nodes, self._last = {}, None
        conversation = self._conversations[-1]
        # The first version of the format is a plain list, whose entries go by their numbers.
        id = string_at(entry, "id") or str(len(self._nodes))
        is_root = entry.get("parentId", "") is None
        parent = None if is_root else self._nodes.get(string_at(entry, "parentId"), self._last)
        kept = str(entry.get("firstKeptEntryId", entry.get("firstKeptEntryIndex")))
        node = _Node(id, parent, _turns(entry), kept if entry["type"] == "compaction" else None)
        if parent is not self._last:
            conversation.restart(_prompt(parent))
        for turn in node.turns:
            if turn.role == "assistant":
                conversation.model = conversation.model or string_at(entry, "message", "model")
            conversation.add(turn, id=string_at(entry, "message", "responseId"))
        if node.first_kept:
            conversation.restart(_prompt(node))
        self._nodes[id] = self._last = node

    def finish(self) -> list[Trajectory]:
        return [conversation.finish() for conversation in self._conversations]


def _turns(entry: Any) -> list[Turn]:
    message = field(entry, "message", dict) if entry["type"] == "message" else entry
    match field(message, "role", str) if message is not entry else string_at(entry, "type"):
        case "bashExecution":  # A command that the user ran.
            return [] if message.get("excludeFromContext") else [Turn("user", string_at(message, "output"))]
        case "compaction" | "branch_summary" | "compactionSummary" | "branchSummary":
            return [Turn("system", string_at(message, "summary"))]  # The prompt that it answers is not logged.
        case "custom_message" | "custom" | "hookMessage":
            return list(turns_in({"content": message.get("content")}, "user")) if "content" in message else []
        case role if role in (*ROLES, "toolResult"):  # A request that failed leaves an empty reply.
            return [turn for turn in turns_in(message) if turn != Turn("assistant")]
        case kind:
            return [Turn("", unread=[kind])] if {"message", "content"} & entry.keys() else []


def _prompt(node: _Node | None) -> list[Turn]:
    """The turns from the root to the node. The last compaction stands for those before the first that it kept."""
    path, compaction = [], None
    while node:
        if node.first_kept is None:
            path.append(node)
        elif compaction is None:
            compaction = node
        node = None if compaction and node.id == compaction.first_kept else node.parent
    return [turn for each in (compaction, *reversed(path)) if each for turn in each.turns]
