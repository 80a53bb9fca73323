"""One view of the messages of the chat, Responses and Messages APIs."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}


class MessageError(ValueError):
    pass


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str
    """JSON as a rule, but a model can write anything, and a custom tool takes free text."""


@dataclass
class Turn:
    role: str
    """system, user, assistant or tool, if the message was a valid one."""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    reasoning: str = ""
    answers: str = ""
    """For a tool's result, the id of its call."""
    failed: bool = False

    def join(self, *parts: "Turn") -> "Turn":
        self.text += "".join(part.text for part in parts)
        self.reasoning += "".join(part.reasoning for part in parts)
        self.calls += (call for part in parts for call in part.calls)
        return self


def conversations_of(body: dict[str, Any]) -> list[list[Turn]]:
    """One for each conversation in a request. Only batched chat has several."""
    system = [Turn("system", text_of(body[key])) for key in ("system", "instructions") if body.get(key)]
    items = body.get("messages") or body.get("input") or []
    if isinstance(items, str):
        return [[*system, Turn("user", text_of(items))]]
    if not isinstance(items, list):
        raise MessageError("the messages must be a list")
    return [system + turns_of(each) for each in (items if items and isinstance(items[0], list) else [items])]


def turns_of(items: Iterable[Any]) -> list[Turn]:
    turns: list[list[Turn]] = []  # The parts of each.
    for number, item in enumerate(items, 1):
        try:
            for turn in turns_in(item):
                # Responses spreads one reply over several items, which only it gives a type and no usage.
                is_part = item.get("type") and "usage" not in item and "output" not in item
                if is_part and turns and turn.role == turns[-1][0].role == "assistant":
                    turns[-1].append(turn)
                else:
                    turns.append([turn])
        except MessageError as error:
            raise MessageError(f"message {number}: {error}") from error
    return [first.join(*rest) if rest else first for first, *rest in turns]


def turns_in(item: Any, default_role: str = "") -> Iterator[Turn]:
    """A message of the Messages API holds tool results too. Items that no model reads or writes give nothing."""
    if not isinstance(item, dict):
        raise MessageError("it is not an object")
    kind = string_at(item, "type") or "message"
    if item.get("object") == "response":  # mini-swe-agent keeps whole responses among its messages.
        yield reply_in(list_at(item, "output"))
    elif kind.endswith("_call_output"):
        yield Turn("tool", text_of(item.get("output")), answers=string_at(item, "call_id"))
    elif kind.endswith("_call"):
        arguments = item.get("arguments") or item.get("input") or item.get("action")
        yield Turn("assistant", calls=[call_of(item.get("call_id"), item.get("name") or kind, arguments)])
    elif kind == "reasoning":
        yield Turn("assistant", reasoning=text_of(item.get("content")) or text_of(item.get("summary")))
    elif kind == "message" or "content" in item:
        yield from _message(item, string_at(item, "role") or default_role)


def reply_in(items: Iterable[Any]) -> Turn:
    turns = (turn for item in items for turn in turns_in(item, "assistant"))
    return Turn("assistant").join(*(turn for turn in turns if turn.role == "assistant"))


def tool_names(body: dict[str, Any]) -> list[str]:
    """Codex may put its tools in an `additional_tools` item, and inside namespaces."""
    pending = [*list_at(body, "tools"), *list_at(body, "functions")]
    pending += [item for item in list_at(body, "input") if string_at(item, "type") == "additional_tools"]
    names = []
    while pending:
        tool = pending.pop()
        if isinstance(tool, dict) and "tools" in tool:
            pending += list_at(tool, "tools")
        else:
            names.append(string_at(tool, "function", "name") or string_at(tool, "name"))
    return names


def call_of(id: object, name: object, arguments: object) -> Call:
    if not isinstance(arguments, str):
        arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
    return Call(id if isinstance(id, str) else "", text_of(name), text_of(arguments))


def text_of(content: Any) -> str:
    """Of a string, or a list of parts. Images count for nothing."""
    if isinstance(content, str):
        return content if content.isascii() else content.encode(errors="replace").decode()  # Half a surrogate pair.
    if isinstance(content, list):
        return "".join(map(text_of, content))
    return text_of(content.get("text", content.get("content"))) if isinstance(content, dict) else ""


def string_at(entry: Any, *keys: str) -> str:
    """An optional string some levels down."""
    for key in keys:
        entry = entry.get(key) if isinstance(entry, dict) else None
    return text_of(entry) if isinstance(entry, str) else ""


def list_at(entry: Any, key: str) -> list[Any]:
    value = entry.get(key) if isinstance(entry, dict) else None
    return value if isinstance(value, list) else []


def decoded(value: Any) -> Any:
    """What a string holds, if that is a JSON object or list. Anything else stays as it is."""
    if isinstance(value, str) and value[:64].lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _message(item: dict[str, Any], role: str) -> Iterator[Turn]:
    if not role:
        raise MessageError("'role' is missing")
    turn = Turn(_ROLES.get(role, role), answers=string_at(item, "tool_call_id"))
    turn.reasoning = text_of(item.get("reasoning_content") or item.get("reasoning"))
    for call in [*list_at(item, "tool_calls"), *filter(None, [item.get("function_call")])]:
        if not isinstance(call, dict) or not isinstance(
            inner := call.get("function") or call.get("custom") or call, dict
        ):
            raise MessageError("a tool call is not an object")
        turn.calls.append(call_of(call.get("id"), inner.get("name"), inner.get("arguments", inner.get("input"))))
    content: Any = item.get("content")
    texts, thoughts, has_results = [], [], False
    for part in content if isinstance(content, list) else [content]:
        match string_at(part, "type"):
            case "tool_use":
                turn.calls.append(call_of(part.get("id"), part.get("name"), part.get("input")))
            case "tool_result":
                has_results = True
                answers, failed = string_at(part, "tool_use_id"), bool(part.get("is_error"))
                yield Turn("tool", text_of(part.get("content")), answers=answers, failed=failed)
            case "thinking" | "reasoning":
                thoughts.append(text_of(part.get("thinking") or part))
            case _:
                texts.append(text_of(part))
    # Gateways give the same thinking in both places.
    turn.text, turn.reasoning = "".join(texts), "".join(thoughts) or turn.reasoning
    if turn.text or not has_results:
        yield turn
