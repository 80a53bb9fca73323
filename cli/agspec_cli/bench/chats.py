"""Turns a logged session into the chat requests that its agent might have sent."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from agspec_core.offline.trajectory import Call, ToolCall, Trajectory

Message = dict[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def tools(trajectory: Trajectory) -> list[dict[str, Any]]:
    """Returns the tools' schemas as inferred from the session's tool calls, since few logs keep the real ones."""
    found: dict[str, dict[str, Any]] = {}
    for each in (each for call in trajectory.calls for each in call.tool_calls):
        types = {name: {"type": _TYPES.get(type(value), "string")} for name, value in _arguments(each).items()}
        found[each.name] = types | found.get(each.name, {})
    return [
        {
            "type": "function",
            "function": {"name": name, "description": name, "parameters": {"type": "object", "properties": types}},
        }
        for name, types in found.items()
    ]


def chats(trajectory: Trajectory, *, with_tools: bool) -> Iterator[list[Message]]:
    """Yields each request's messages. Without tools, replies spell out their tool calls, and results are user turns."""
    threads: dict[str, list[Message]] = {}
    ids = (f"{number:09}" for number in itertools.count())  # Mistral's templates want nine characters.
    for call in trajectory.calls:
        # Each agent, named by `role`, has its own conversation. A `fresh` call starts that conversation anew.
        earlier = [] if call.fresh else threads.get(call.role, [])
        messages = [*earlier, *_inputs(call, earlier[-1].get("tool_calls", []) if earlier else [])]
        yield messages
        reply: Message = {"role": "assistant", "content": call.output if with_tools else trajectory.written(call)}
        if with_tools and call.tool_calls:
            reply["tool_calls"] = [
                {"id": next(ids), "type": "function", "function": {"name": each.name, "arguments": _arguments(each)}}
                for each in call.tool_calls
            ]
        threads[call.role] = [*messages, reply]


def _inputs(call: Call, tool_calls: list[Message]) -> list[Message]:
    """Returns a result for each of `tool_calls`, or else one user turn. The last message gets all remaining text."""
    texts = [item.text for item in call.inputs if item.text]
    if not tool_calls:
        return [{"role": "user", "content": "\n\n".join(texts)}]
    last = len(tool_calls) - 1
    results = [*(texts + [""] * last)[:last], "\n\n".join(texts[last:])]
    return [
        {"role": "tool", "tool_call_id": each["id"], "content": text}
        for each, text in zip(tool_calls, results, strict=True)
    ]


def _arguments(call: ToolCall) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        arguments = json.loads(call.arguments)
        if isinstance(arguments, dict):
            return arguments
    return {"input": call.arguments}
