"""Builds a session's calls from a log's turns.

A result is a tool's output with the command or path that caused it, which some agents send as a user's turn. The
server's own code extracts the results here, so that a replay indexes what the sidecar would have.
"""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from agspec_core.offline.logs.sameness import random_part
from agspec_core.offline.spelling import style_by_name
from agspec_core.offline.trajectory import Call, Input, ToolCall, Trajectory
from agspec_core.text.views import File
from agspec_proto.chat import turns
from agspec_proto.chat.results import NewResults, ResultReader
from agspec_proto.chat.turns import Turn
from agspec_proto.files import json_data

ROLES = ("system", "user", "assistant", "tool")


@dataclass
class _Agent:
    inputs: list[Input] = field(default_factory=list)
    fresh: bool = True
    results: ResultReader = field(default_factory=ResultReader)
    last_call: int = 0
    last_reply: Turn | None = None


class Conversation:
    """A conversation collects one session's calls. Each role has turns of its own."""

    def __init__(self, name: str, model: str = "") -> None:
        self.name = name
        self.model = model
        self.unread: list[str] = []
        """Each part of the log that was not understood is listed by its kind."""
        self._resent_unread: Counter[str] = Counter()  # Requests resend parts, so each kind keeps its highest count.
        self._calls: list[Call] = []
        self._agents: defaultdict[str, _Agent] = defaultdict(_Agent)
        self._resent = NewResults()

    def add(self, turn: Turn, role: str = "main", id: str = "", files: tuple[File, ...] = ()) -> None:
        """Adds a turn, and an assistant's turn as a call of the model. `id` is the response's id, if it was logged."""
        if turn.role != "assistant":
            return self.add_context(turn, role)
        agent = self._agents[role]
        self.unread += turn.unread
        agent.last_reply = replace(turn, calls=turn.calls[:], unread=[])
        agent.results.read(agent.last_reply)  # The reader notes the reply's calls, to match later results with them.
        calls = tuple(map(as_tool_call, turn.calls))
        # An id's random part, if it has one, identifies the reply wherever a resumed session logs it again.
        name = random_part(id) or _name_of(turn)
        self._calls.append(Call(role, tuple(agent.inputs), turn.reasoning + turn.text, calls, files, agent.fresh, name))
        agent.inputs = []
        agent.fresh = False
        agent.last_call = len(self._calls) - 1

    def add_context(self, turn: Turn, role: str = "main") -> None:
        """Adds a turn that the model only read, even if the turn is an assistant's."""
        agent = self._agents[role]
        self.unread += turn.unread
        if turn.role in ROLES:
            agent.inputs.append(replace(_as_input(turn), results=tuple(agent.results.read(turn))))
        elif turn.role:
            raise json_data.SchemaError(f"a message has the unknown role {turn.role!r}")

    def continue_reply(self, turn: Turn, role: str = "main") -> None:
        """Extends the role's last reply, for logs that split replies. Inputs in between go to the next call."""
        agent = self._agents[role]
        if agent.last_reply is None:
            return self.add(turn, role)
        self.unread += turn.unread
        agent.last_reply.join(turn)
        last = self._calls[agent.last_call]
        calls = tuple(map(as_tool_call, turn.calls))
        output = last.output + turn.reasoning + turn.text
        self._calls[agent.last_call] = replace(
            last, output=output, tool_calls=last.tool_calls + calls, id=last.id or _name_of(turn)
        )

    def restart(self, prompt: Iterable[Turn] = (), role: str = "main") -> None:
        """The role's next prompt begins anew, with turns whose results an earlier call has indexed already."""
        agent = self._agents[role]
        agent.fresh = True
        agent.inputs = list(map(_as_input, prompt))

    def resend(self, prompt: list[Turn], known: int, role: str = "main") -> None:
        """Sets a request's whole prompt. Unless `known` is 0, that many turns are the role's last prompt and reply."""
        agent = self._agents[role]
        agent.fresh = not known
        agent.inputs = list(map(_as_input, prompt[known:]))
        unread = Counter(kind for turn in prompt if turn.role != "assistant" for kind in turn.unread)
        self._resent_unread |= unread + Counter(f"role {turn.role}" for turn in prompt if turn.role not in ROLES)
        agent.inputs.append(Input("", tuple(self._resent.take(prompt))))

    def finish(self) -> Trajectory:
        unread = (*self.unread, *self._resent_unread.elements())
        trajectory = Trajectory(self.name, self.model, "json", tuple(self._calls), unread)
        return trajectory.respelled("xml", template=None) if style_by_name(self.model) == "xml" else trajectory


def without_copies(trajectories: Iterable[Trajectory]) -> list[Trajectory]:
    """Returns the sessions, with the replies that a resumed or forked session logs again moved into its prompts."""
    seen: set[tuple[str, int]] = set()
    kept = []
    for trajectory in trajectories:
        calls = []
        carried: dict[str, Call] = {}
        keys = [(call.id, hash((call.output, call.tool_calls))) for call in trajectory.calls]
        for call, key in zip(trajectory.calls, keys, strict=True):
            copy = carried.pop(call.role, None)
            if copy and not call.fresh:
                inputs = (*copy.inputs, Input(trajectory.written(copy), (), copy.tool_calls), *call.inputs)
                call = replace(call, inputs=inputs, fresh=copy.fresh)
            if call.id and key in seen:
                carried[call.role] = call
            else:
                calls.append(call)
            seen.add(key)
        if calls:
            kept.append(replace(trajectory, calls=tuple(calls)))
    return kept


def as_tool_call(call: turns.Call) -> ToolCall:
    """Returns the call as a ToolCall, or raises SchemaError if its arguments are nested too deeply to spell."""
    try:
        with contextlib.suppress(ValueError):
            json.loads(call.arguments)
    except RecursionError:
        raise json_data.SchemaError("a tool call's arguments are nested too deeply") from None
    return ToolCall(call.name, call.arguments)


def logged_call(entry: Any, id: object = "", name_key: str = "name") -> turns.Call:
    """Returns the entry's tool call. The arguments may be JSON text or an object, and may sit under `function`."""
    entry = json_data.field(entry, "function", dict, entry)
    return turns.call_of(id, json_data.field(entry, name_key, str), entry.get("arguments"))


def _as_input(turn: Turn) -> Input:
    calls = tuple(map(as_tool_call, turn.calls))
    return Input(turn.text + "".join(call.spelled("json") for call in calls), (), calls)


def _name_of(reply: Turn) -> str:
    return next(filter(None, (random_part(call.id) for call in reply.calls)), "")
