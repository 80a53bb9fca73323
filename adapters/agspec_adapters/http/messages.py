"""One view of the requests and replies of the four APIs: chat, completions, Responses and Messages."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_DIFF = re.compile(r"(^|\n|\\n)(@@ -\d|@@ \.\.\. @@|\*\*\* (Begin Patch|Update File: ))")
_READING_TOOL = re.compile(r"read|view|open", re.IGNORECASE)
_CODEX_PREAMBLE = re.compile(
    r"\A(?:(?:Chunk ID|Exit code|Wall time|Process|Original token|Total output).*\n)+Output:\n"
)


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Any
    """JSON text, an object, or the free text of a custom tool."""


@dataclass
class Turn:
    role: str
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    answers: str = ""
    """For a tool's result, the id of its call."""


@dataclass(frozen=True)
class Result:
    """The fields of ToolOutput."""

    text: str
    command: str = ""
    path: str = ""


def turns_of(body: dict[str, Any]) -> list[Turn]:
    turns = [Turn("system", _text(body[key])) for key in ("system", "instructions") if body.get(key)]
    items = body.get("messages") or body.get("input") or []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        for turn in _turns(item):
            if turns and turn.role == turns[-1].role == "assistant":  # Responses spreads one reply over items.
                turns[-1].text += turn.text
                turns[-1].calls += turn.calls
            else:
                turns.append(turn)
    return turns


def writes_diffs(body: dict[str, Any], turns: list[Turn]) -> bool:
    names = [(tool.get("function") or tool).get("name") for tool in body.get("tools") or ()]
    written = (
        text
        for turn in turns
        if turn.role in ("assistant", "system", "developer")
        for text in (turn.text, *(_as_text(call.arguments) for call in turn.calls))
    )
    return "apply_patch" in names or any(("@@" in text or "*** " in text) and _DIFF.search(text) for text in written)


def results_of(turns: list[Turn]) -> Iterator[Result]:
    """Scaffolds without tool calls send their results as the user's later turns."""
    calls: dict[str, Call] = {}
    has_replied = False
    for turn in turns:
        calls |= {call.id: call for call in turn.calls}
        has_replied |= turn.role == "assistant"
        if turn.role == "tool":
            yield from _results(turn.text, calls.get(turn.answers))
        elif turn.role == "user" and has_replied and not calls and turn.text:
            yield Result(turn.text)


def reply_of(response: bytes) -> tuple[Turn, str]:
    """The reply in a whole response, streamed or not, and the response's id."""
    if response.lstrip().startswith(b"{"):
        events = [json.loads(response)]
    else:
        events = [json.loads(line[5:]) for line in response.splitlines() if line.startswith((b"data: {", b"data:{"))]
    reply, response_id = Turn("assistant"), ""
    for event in events:
        event = event.get("response") if event.get("type") == "response.completed" else event
        response_id = event.get("id") or response_id
        items = list(event.get("output") or ())
        for choice in event.get("choices") or ():
            items.append(choice.get("delta") or choice.get("message") or {"content": choice.get("text")})
        if event.get("type") == "message":
            items.append(event)
        elif event.get("type") in ("content_block_start", "content_block_delta"):
            items.append({"content": [event.get("content_block") or event.get("delta")]})
        for turn in (turn for item in items for turn in _turns(item) if turn.role != "tool"):
            reply.text += turn.text
            reply.calls += [call for call in turn.calls if call.id]
    return reply, response_id


def _turns(item: dict[str, Any]) -> Iterator[Turn]:
    kind, content = item.get("type") or "message", item.get("content")
    if kind.endswith("_call_output"):
        yield Turn("tool", _text(item.get("output")), answers=item.get("call_id") or "")
    elif kind.endswith("_call"):
        arguments = item.get("arguments") or item.get("input") or item.get("action")
        yield Turn("assistant", calls=[Call(item.get("call_id") or "", item.get("name") or "", arguments)])
    elif kind == "message":
        turn = Turn(item.get("role") or "assistant", _text(content), answers=item.get("tool_call_id") or "")
        for call in item.get("tool_calls") or ():
            function = call.get("function") or {}
            turn.calls.append(Call(call.get("id") or "", function.get("name") or "", function.get("arguments")))
        for block in content if isinstance(content, list) else ():
            if isinstance(block, dict) and block.get("type") == "tool_use":
                turn.calls.append(Call(block.get("id") or "", block.get("name") or "", block.get("input")))
            elif isinstance(block, dict) and block.get("type") == "tool_result":
                yield Turn("tool", _text(block.get("content")), answers=block.get("tool_use_id") or "")
        yield turn


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_text(part.get("text") if isinstance(part, dict) else part) for part in content)
    return content if isinstance(content, str) else ""


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _object(value: Any) -> dict[str, Any]:
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, dict) else {}


def _results(text: str, call: Call | None) -> Iterator[Result]:
    arguments = (_object(call.arguments) or {"input": call.arguments}) if call else {}
    command = arguments.get("command") or arguments.get("cmd") or ""
    if isinstance(command, list):
        command = command[-1] if command[1:2] in (["-c"], ["-lc"]) else " ".join(map(str, command))
    path = next((arguments[key] for key in ("file_path", "filePath", "path") if key in arguments), "")
    reads = call and isinstance(path, str) and (command == "view" or _READING_TOOL.search(call.name))

    wrapped = _object(text)  # mini-swe-agent and Codex show output inside JSON.
    if isinstance(wrapped.get("output"), str):
        text = wrapped["output"]
        command = "" if wrapped.get("returncode") else command
    if text := _CODEX_PREAMBLE.sub("", text):
        yield Result(text, "", path) if reads else Result(text, str(command))
    # Codex's result does not repeat the patch, which is what keeps our copy of the file current.
    for value in (command, arguments.get("input"), arguments.get("patch")):
        if isinstance(value, str) and "*** Begin Patch" in value and "Success" in text:
            yield Result(value)
