"""Reads the pi coding agent's session files. Entries form a tree, and the replies on every branch count."""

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
    """A compaction has the id of the first node that it kept after its summary. Other nodes have None."""


class Entries:
    def __init__(self, name: str) -> None:
        self._name = name
        self._conversations: list[Conversation] = []
        self._nodes: dict[str, _Node] = {}
        self._last: _Node | None = None

    def takes(self, entry: Any) -> bool:
        """Returns whether the log entry is in pi's format. After the first, any entry with a type is."""
        kind = string_at(entry, "type")
        is_own = (kind == "session" and "cwd" in entry) or (kind == "message" and string_at(entry, "message", "role"))
        return bool(is_own or (kind and self._conversations))

    def add(self, entry: Any) -> None:
        if entry["type"] == "session" or not self._conversations:
            self._conversations.append(Conversation(string_at(entry, "id") or self._name))
            self._nodes = {}
            self._last = None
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
        self._nodes[id] = node
        self._last = node

    def finish(self) -> list[Trajectory]:
        return [conversation.finish() for conversation in self._conversations]


def _turns(entry: Any) -> list[Turn]:
    if entry["type"] == "message":
        message = field(entry, "message", dict)
        kind = field(message, "role", str)
    else:
        message = entry
        kind = string_at(entry, "type")
    match kind:
        case "bashExecution":  # The user ran this command.
            return [] if message.get("excludeFromContext") else [Turn("user", string_at(message, "output"))]
        case "compaction" | "branch_summary" | "compactionSummary" | "branchSummary":
            return [Turn("system", string_at(message, "summary"))]  # The summary's own prompt is not logged.
        case "custom_message" | "custom" | "hookMessage":
            return list(turns_in({"content": message.get("content")}, "user")) if "content" in message else []
        case _ if kind in (*ROLES, "toolResult"):  # A request that failed leaves an empty reply.
            return [turn for turn in turns_in(message) if turn != Turn("assistant")]
        case _:
            return [Turn("", unread=[kind])] if {"message", "content"} & entry.keys() else []


def _prompt(node: _Node | None) -> list[Turn]:
    """Returns the turns from the root to the node. The last compaction replaces the turns that it did not keep."""
    path = []
    compaction = None
    while node:
        if node.first_kept is None:
            path.append(node)
        elif compaction is None:
            compaction = node
        node = None if compaction and node.id == compaction.first_kept else node.parent
    return [turn for each in (compaction, *reversed(path)) if each for turn in each.turns]
