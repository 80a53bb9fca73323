"""The workload format of docs/benchmarks.md: one session a line."""

import json
from pathlib import Path
from typing import Any

from agspec_core.loaders.records import LogError, ShapeError, field, json_values, read_text, text_of
from agspec_core.trajectory import Call, File, Input, ToolCall, Trajectory


def read(path: Path) -> list[Trajectory]:
    trajectories = []
    for line, record in json_values(path, read_text(path)):
        try:
            trajectories.append(parse(record, f"{path.name}:{line}"))
        except ShapeError as error:
            raise LogError(path, error, line) from error
    if not trajectories:
        raise LogError(path, "the file is empty")
    return trajectories


def parse(record: Any, name: str) -> Trajectory:
    calls = field(record, "calls", list)
    style = field(record, "tool_call_style", str, "json")
    if style not in ("json", "xml"):
        raise ShapeError(f"'tool_call_style' must be json or xml, not {style!r}")
    files: dict[int, list[File]] = {}
    for file in field(record, "files", list, []):
        opened = File(field(file, "path", str), text_of(file.get("text")))
        files.setdefault(field(file, "before_call", int), []).append(opened)
    return Trajectory(
        id=str(record.get("id") or name),
        model=field(record, "model", str, ""),
        tool_call_style="xml" if style == "xml" else "json",
        calls=tuple(_call(call, files.get(number, [])) for number, call in enumerate(calls)),
    )


def tool_call(record: Any) -> ToolCall:
    name = field(record, "name", str)
    arguments = record.get("arguments", {})
    return ToolCall(name, text_of(arguments if isinstance(arguments, str) else json.dumps(arguments)))


def _call(record: Any, files: list[File]) -> Call:
    context = field(record, "context", str, "append")
    if context not in ("append", "fresh"):
        raise ShapeError(f"'context' must be append or fresh, not {context!r}")
    if "output" not in record and "tool_calls" not in record:
        raise ShapeError("a call has neither 'output' nor 'tool_calls'")
    return Call(
        role=field(record, "agent", str, "main"),
        inputs=tuple(
            Input(is_tool_output=field(item, "kind", str, "user") == "tool", text=text_of(item.get("text")))
            for item in field(record, "new_input", list)
        ),
        output=text_of(record.get("reasoning")) + text_of(record.get("output")),
        tool_calls=tuple(map(tool_call, field(record, "tool_calls", list, []))),
        files=tuple(files),
        fresh=context == "fresh",
    )
