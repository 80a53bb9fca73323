"""Reads and writes the workload format of docs/measure.md, which has one agent run, as JSON, on each line."""

from dataclasses import asdict
from typing import Any

from agspec_core.offline.logs.conversation import as_tool_call, logged_call
from agspec_core.offline.trajectory import Call, Input, Trajectory
from agspec_core.text.views import File
from agspec_proto.chat.results import Result
from agspec_proto.chat.turns import text_of
from agspec_proto.files.json_data import SchemaError, field


def takes(entry: dict[str, Any]) -> bool:
    return "calls" in entry


def parse(entry: Any, name: str) -> list[Trajectory]:
    calls = field(entry, "calls", list)
    style = field(entry, "tool_call_style", str, "json")
    if style not in ("json", "xml"):
        raise SchemaError(f"'tool_call_style' must be json or xml, not {style!r}")
    files: dict[int, list[File]] = {}
    for file in field(entry, "files", list, []):
        opened = File(field(file, "path", str), text_of(file.get("text")))
        files.setdefault(field(file, "before_call", int), []).append(opened)
    trajectory = Trajectory(
        id=str(entry.get("id") or name),
        model=field(entry, "model", str, ""),
        tool_call_style="xml" if style == "xml" else "json",
        calls=tuple(_call(call, files.get(number, [])) for number, call in enumerate(calls)),
        is_style_stated=True,
    )
    return [trajectory]


def entry_of(trajectory: Trajectory) -> dict[str, Any]:
    """Returns an entry that `parse` reads back as the same calls."""
    calls = [
        {
            "agent": call.role,
            "context": "fresh" if call.fresh else "append",
            "new_input": [{"text": item.text, "results": list(map(asdict, item.results))} for item in call.inputs],
            "output": call.output,
            "tool_calls": list(map(asdict, call.tool_calls)),
        }
        for call in trajectory.calls
    ]
    files = [
        {"before_call": number, "path": file.path, "text": file.text}
        for number, call in enumerate(trajectory.calls)
        for file in call.files
    ]
    header = {"id": trajectory.id, "model": trajectory.model, "tool_call_style": trajectory.tool_call_style}
    return header | {"calls": calls, "files": files}


def _call(entry: Any, files: list[File]) -> Call:
    context = field(entry, "context", str, "append")
    if context not in ("append", "fresh"):
        raise SchemaError(f"'context' must be append or fresh, not {context!r}")
    if "output" not in entry and "tool_calls" not in entry:
        raise SchemaError("a call has neither 'output' nor 'tool_calls'")
    return Call(
        role=field(entry, "agent", str, "main"),
        inputs=tuple(map(_input, field(entry, "new_input", list))),
        output=text_of(entry.get("reasoning")) + text_of(entry.get("output")),
        tool_calls=tuple(as_tool_call(logged_call(each)) for each in field(entry, "tool_calls", list, [])),
        files=tuple(files),
        fresh=context == "fresh",
    )


def _input(entry: Any) -> Input:
    is_result = field(entry, "kind", str, "user") == "tool"
    text = text_of(entry.get("text"))
    results = field(entry, "results", list, [{"text": text}] if is_result else [])
    return Input(text, tuple(map(_result, results)))


def _result(entry: Any) -> Result:
    command = field(entry, "command", str, "")
    path = field(entry, "path", str, "")
    return Result(text_of(entry.get("text")), command, path)
