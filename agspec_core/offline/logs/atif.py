"""Reads ATIF, the trajectory format that Harbor writes for many agents."""

import re
from typing import Any

from agspec_core.offline.logs.conversation import Conversation, logged_call
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import Turn, string_at, text_of, unread_in
from agspec_proto.files.json_data import SchemaError, field

# Harbor adds a filler to replies, which the model did not write, and an appendix to results, which it did not see.
_FILLER = re.compile(r"Executed \S+( \S+)?")
_APPENDIX = re.compile(r"(?:\A|\n\n)\[(?:stdout\]\n|stderr\]\n|metadata\] \{|error\] tool reported|exit_code\] )")


def takes(entry: dict[str, Any]) -> bool:
    return "steps" in entry and str(entry.get("schema_version")).startswith("ATIF")


def parse(entry: Any, name: str) -> list[Trajectory]:
    conversation = Conversation(string_at(entry, "session_id") or name, string_at(entry, "agent", "model_name"))
    _Agent(conversation, entry, "main").read()
    return [conversation.finish()]


class _Agent:
    def __init__(self, conversation: Conversation, entry: Any, role: str) -> None:
        self._conversation = conversation
        self._record = entry
        self._role = role
        embedded = enumerate(field(entry, "subagent_trajectories", list, []))
        self._announcer = ""  # This is the last reply's role if it had no tool calls, which may follow in a new step.
        self._children = {string_at(each, "trajectory_id") or str(number): each for number, each in embedded}

    def read(self) -> None:
        open_role = ""  # The next step may continue this role's reply.
        for number, step in enumerate(field(self._record, "steps", list), 1):
            try:
                source = field(step, "source", str)
                self._conversation.unread += unread_in(step.get("message"))
                role = "sub-agent" if field(step, "extra", dict, {}).get("is_sidechain") else self._role
                if source == "agent":
                    open_role = self._reply(step, role, open_role)
                elif source in ("user", "system"):
                    self._conversation.add(Turn(source, text_of(step.get("message"))), role)
                    open_role = ""
                    self._announcer = ""
                else:
                    raise SchemaError(f"'source' must be system, user or agent, not {source!r}")
                for result in field(field(step, "observation", dict, {}), "results", list, []):
                    self._observe(result, role)
            except SchemaError as error:
                raise SchemaError(f"step {number}: {error}") from error
        for name in list(self._children):
            self._read_child(name)

    def _reply(self, step: Any, role: str, open_role: str) -> str:
        """Adds a step. Returns the role, such as `main`, whose reply the next step may continue, or an empty string."""
        entries = field(step, "tool_calls", list, [])
        calls = [logged_call(each, string_at(each, "tool_call_id"), "function_name") for each in entries]
        message = text_of(step.get("message"))
        text = "" if calls and _FILLER.fullmatch(message) else message
        turn = Turn("assistant", text, calls, text_of(step.get("reasoning_content")))
        self._conversation.model = self._conversation.model or string_at(step, "model_name")
        is_announced = role == self._announcer and text != message
        self._announcer = "" if calls else role
        if step.get("is_copied_context") or step.get("llm_call_count") == 0:  # No model wrote the step in this run.
            self._conversation.add_context(turn, role)
            self._announcer = ""
            return ""
        # Only the first step of a reply has metrics. In a log without any, only filler shows that a reply was split.
        if (role == open_role or is_announced) and not (step.get("metrics") or step.get("llm_call_count")):
            self._conversation.continue_reply(turn, role)
            return open_role
        self._conversation.add(turn, role)
        return role if step.get("metrics") else ""

    def _observe(self, result: Any, role: str) -> None:
        for reference in field(result, "subagent_trajectory_ref", list, []):
            self._read_child(string_at(reference, "trajectory_id"))
        self._conversation.unread += unread_in(result.get("content"))
        text = _APPENDIX.split(text_of(result), maxsplit=1)[0]
        self._conversation.add(Turn("tool", text, answers=string_at(result, "source_call_id")), role)

    def _read_child(self, name: str) -> None:
        if name in self._children:
            self._conversation.restart(role="sub-agent")
            _Agent(self._conversation, self._children.pop(name), "sub-agent").read()
