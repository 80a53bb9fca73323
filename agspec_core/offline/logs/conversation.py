"""Turns a log's turns, in order, into calls. Its tool results are found as the middleware finds them."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from agspec_core.offline.trajectory import Call, Input, ToolCall, ToolCallStyle, Trajectory
from agspec_proto.chat import turns
from agspec_proto.chat.results import NewResults, ResultReader
from agspec_proto.chat.turns import Turn
from agspec_proto.files import json_data
from agspec_proto.lineage.proofs import random_part

# Logs show tool calls as JSON whatever the model wrote, so only its name tells.
_XML_MODELS = re.compile(r"qwen-?3(-coder|\.[5-9])", re.IGNORECASE)


@dataclass
class _Agent:
    inputs: list[Input] = field(default_factory=list)
    fresh: bool = True
    results: ResultReader = field(default_factory=ResultReader)
    last_call: int = 0
    last_reply: Turn | None = None


class Conversation:
    """One session. Each of its roles has turns of its own."""

    def __init__(self, name: str, model: str = "") -> None:
        self.name = name
        self.model = model
        self._calls: list[Call] = []
        self._agents: defaultdict[str, _Agent] = defaultdict(_Agent)
        self._resent = NewResults()

    def add(self, turn: Turn, role: str = "main", id: str = "") -> None:
        """An assistant's turn is a call of the model. `id` is the response's, if the log has it."""
        if turn.role != "assistant":
            return self.add_context(turn, role)
        agent = self._agents[role]
        agent.last_reply = replace(turn, calls=turn.calls[:])
        agent.results.read(agent.last_reply)
        calls, name = tuple(map(spellable, turn.calls)), random_part(id) or _name_of(turn)
        self._calls.append(Call(role, tuple(agent.inputs), turn.reasoning + turn.text, calls, (), agent.fresh, name))
        agent.inputs, agent.fresh, agent.last_call = [], False, len(self._calls) - 1

    def add_context(self, turn: Turn, role: str = "main") -> None:
        """A turn that the model only reads, even an assistant's."""
        agent = self._agents[role]
        if turn.role not in ("system", "user", "assistant", "tool"):
            raise json_data.ShapeError(f"a message has the unknown role {turn.role!r}")
        agent.inputs.append(Input(self._as_prompt(turn), tuple(agent.results.read(turn))))

    def continue_reply(self, turn: Turn, role: str = "main") -> None:
        """For logs that split one reply. What was observed in between goes to the next call."""
        agent = self._agents[role]
        if agent.last_reply is None:
            return self.add(turn, role)
        agent.last_reply.join(turn)
        last, calls = self._calls[agent.last_call], tuple(map(spellable, turn.calls))
        output = last.output + turn.reasoning + turn.text
        self._calls[agent.last_call] = replace(
            last, output=output, tool_calls=last.tool_calls + calls, id=last.id or _name_of(turn)
        )

    def resend(self, prompt: list[Turn], known: int, role: str = "main") -> None:
        """A request's whole prompt. Its first `known` turns are the role's last prompt and reply, if that is not 0."""
        agent = self._agents[role]
        agent.fresh = not known
        agent.inputs = [Input(self._as_prompt(turn)) for turn in prompt[known:]]
        agent.inputs.append(Input("", tuple(self._resent.take(prompt))))

    def finish(self) -> Trajectory:
        return Trajectory(self.name, self.model, self._style, tuple(self._calls))

    @property
    def _style(self) -> ToolCallStyle:
        return "xml" if _XML_MODELS.search(self.model) else "json"

    def _as_prompt(self, turn: Turn) -> str:
        return turn.text + "".join(spellable(call).spelled(self._style) for call in turn.calls)


def without_copies(trajectories: Iterable[Trajectory]) -> list[Trajectory]:
    """A resumed or forked session logs its earlier replies again. There they become part of the prompt."""
    seen: set[tuple[str, int]] = set()
    kept = []
    for trajectory in trajectories:
        calls, carried = [], dict[str, Call]()
        keys = [(call.id, hash((call.output, call.tool_calls))) for call in trajectory.calls]
        for call, key in zip(trajectory.calls, keys, strict=True):
            if (copy := carried.pop(call.role, None)) and not call.fresh:
                inputs = (*copy.inputs, Input(trajectory.written(copy)), *call.inputs)
                call = replace(call, inputs=inputs, fresh=copy.fresh)
            if call.id and key in seen:
                carried[call.role] = call
            else:
                calls.append(call)
            seen.add(key)
        if calls:
            kept.append(replace(trajectory, calls=tuple(calls)))
    return kept


def spellable(call: turns.Call) -> ToolCall:
    try:
        with contextlib.suppress(ValueError):
            json.loads(call.arguments)
    except RecursionError:
        raise json_data.ShapeError("a tool call's arguments are nested too deeply") from None
    return ToolCall(call.name, call.arguments)


def logged_call(entry: Any, id: object = "", name_key: str = "name") -> turns.Call:
    """The arguments may be JSON text or an object, and may sit under `function`."""
    entry = json_data.field(entry, "function", dict, entry)
    return turns.call_of(id, json_data.field(entry, name_key, str), entry.get("arguments"))


def _name_of(reply: Turn) -> str:
    return next(filter(None, (random_part(call.id) for call in reply.calls)), "")
