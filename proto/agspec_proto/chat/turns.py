"""Gives one view of the messages of the chat, Responses and Messages APIs, and of messages that are made of `parts`."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_ROLES = {"developer": "system", "function": "tool", "ipython": "tool", "toolResult": "tool", "model": "assistant"}
# Each group matches one kind of part in any of its spellings, such as tool_call, toolCall and tool-call. The parts in
# the group `nothing` have no text that a model writes.
_PART = re.compile(
    r"(?P<text>((in|out)put_|summary_|reasoning_)?text|content|refusal)"
    r"|(?P<thought>thinking|reasoning)"
    r"|(?P<call>(tool|function).?(use|call)|toolCallId)"
    r"|(?P<result>(tool|function).?(result|(call.)?response))"
    r"|(?P<nothing>((in|out)put_)?(image|audio|video|file|document)(.?(url|data|pil|embeds))?|inline.?data|blob|uri"
    r"|redacted.?(thinking|reasoning)|thought.?signature|cache.?point|tool_reference|step.start)",
    re.IGNORECASE,
)
_BOOKKEEPING_ITEMS = ("additional_tools", "item_reference", "mcp_list_tools", "compaction", "ghost_snapshot")
_NOT_WRITTEN = ("type", "id", "call_id", "name", "status", "container_id", "output", "outputs", "result", "results")
_CALLS_KEY = re.compile(r"call|tool.?use", re.IGNORECASE)


class MessageError(ValueError):
    pass


class _PartKind(NamedTuple):
    name: str
    """The name is spelled as in the message."""
    meaning: str
    """The meaning is the name of a group in `_PART`, or empty if the part is not understood."""


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str
    """The arguments are JSON as a rule, but a model can write anything, and a custom tool takes free text."""


@dataclass
class Turn:
    role: str
    """A valid message's role is system, user, assistant or tool. A turn that only carries `unread` has no role."""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    reasoning: str = ""
    answers: str = ""
    """If the turn is a tool's result, this is the id of the tool call that it answers."""
    failed: bool = False
    unread: list[str] = field(default_factory=list)
    """These are the kinds of the parts that were not understood. Only those parts' plain text is in `text`."""

    def join(self, *parts: "Turn") -> "Turn":
        self.text += "".join(part.text for part in parts)
        self.reasoning += "".join(part.reasoning for part in parts)
        self.calls += (call for part in parts for call in part.calls)
        self.unread += (kind for part in parts for kind in part.unread)
        return self


def conversations_of(body: dict[str, Any]) -> list[list[Turn]]:
    """Returns the turns of each conversation in a request. Only batched chat has several conversations."""
    system = [Turn("system", text_of(body[key])) for key in ("system", "instructions") if body.get(key)]
    items = body.get("messages") or body.get("input") or []
    if isinstance(items, str):
        return [[*system, Turn("user", text_of(items))]]
    if not isinstance(items, list):
        raise MessageError("the messages must be a list")
    conversations = items if items and isinstance(items[0], list) else [items]
    return [system + turns_of(each) for each in conversations]


def turns_of(items: Iterable[Any]) -> list[Turn]:
    turns: list[list[Turn]] = []  # Each turn is a list of its parts until they are joined.
    for number, item in enumerate(items, 1):
        try:
            for turn in turns_in(item):
                # The Responses API spreads one reply over several items. Only such items have a type and no usage.
                is_part = item.get("type") and "usage" not in item and "output" not in item
                if turns and (not turn.role or (is_part and turn.role == turns[-1][0].role == "assistant")):
                    turns[-1].append(turn)
                else:
                    turn.role = turn.role or "system"
                    turns.append([turn])
        except MessageError as error:
            raise MessageError(f"message {number}: {error}") from error
    return [first.join(*rest) if rest else first for first, *rest in turns]


def turns_in(item: Any, default_role: str = "") -> Iterator[Turn]:
    """Yields the turns in one item, or none if no model reads or writes the item.

    There may be several, since a message of the Messages API holds tool results too.
    """
    if not isinstance(item, dict):
        raise MessageError("it is not an object")
    kind = string_at(item, "type") or "message"
    if item.get("object") == "response":  # mini-swe-agent keeps whole responses among its messages.
        yield reply_in(list_at(item, "output"))
    elif kind.endswith("_call_output"):
        output = item.get("output")
        yield Turn("tool", text_of(output), answers=string_at(item, "call_id"), unread=unread_in(output))
    elif kind.endswith("_call"):
        # Each built-in tool keeps what the model wrote under keys of its own.
        written = {key: value for key, value in item.items() if key not in _NOT_WRITTEN and value is not None}
        named = next(filter(None, map(written.get, ("arguments", "input", "action", "operation"))), None)
        unnamed = {} if "arguments" in item else written
        arguments = named or unnamed
        yield Turn("assistant", calls=[call_of(item.get("call_id"), item.get("name") or kind, arguments)])
    elif kind == "reasoning":
        yield Turn("assistant", reasoning=text_of(item.get("content")) or text_of(item.get("summary")))
    elif kind == "message" or "content" in item:
        yield from _message(item, string_at(item, "role") or default_role)
    elif kind not in _BOOKKEEPING_ITEMS:
        yield Turn("", unread=[kind])


def reply_in(items: Iterable[Any]) -> Turn:
    turns = (turn for item in items for turn in turns_in(item, "assistant"))
    return Turn("assistant").join(*(turn for turn in turns if turn.role in ("assistant", "")))


def tool_names(body: dict[str, Any]) -> list[str]:
    """Returns the names of a request's tools. Codex may put them in an `additional_tools` item, and in namespaces."""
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
    """Returns the text of a string, a part or a list of parts. Images count for nothing."""
    if isinstance(content, str):
        # Encoding replaces any half of a surrogate pair.
        return content if content.isascii() else content.encode(errors="replace").decode()
    if isinstance(content, list):
        return "".join(map(text_of, content))
    return text_of(content.get("text", content.get("content"))) if isinstance(content, dict) else ""


def unread_in(content: Any) -> list[str]:
    """Returns the kinds of the parts that may hold more than `text_of` reads."""
    kinds = map(_kind_of, content) if isinstance(content, list) else ()
    return [kind for kind, meaning in kinds if meaning not in ("text", "nothing")]


def string_at(entry: Any, *keys: str) -> str:
    """Returns the string that `keys` lead to in nested objects, or an empty string if there is none."""
    for key in keys:
        entry = entry.get(key) if isinstance(entry, dict) else None
    return text_of(entry) if isinstance(entry, str) else ""


def list_at(entry: Any, key: str) -> list[Any]:
    value = entry.get(key) if isinstance(entry, dict) else None
    return value if isinstance(value, list) else []


def decoded(value: Any) -> Any:
    """Returns the JSON object or list that a string holds. Any other value is returned as it is."""
    if isinstance(value, str) and value[:64].lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _message(item: dict[str, Any], role: str) -> Iterator[Turn]:
    if not role:
        raise MessageError("'role' is missing")
    turn = Turn(_ROLES.get(role, role), answers=text_of(_first(item, "tool_call_id", "toolCallId")))
    turn.failed = bool(item.get("isError"))
    turn.reasoning = text_of(item.get("reasoning_content") or item.get("reasoning"))
    for call in [*list_at(item, "tool_calls"), *filter(None, [item.get("function_call")])]:
        inner = (call.get("function") or call.get("custom") or call) if isinstance(call, dict) else None
        if not isinstance(inner, dict):
            raise MessageError("a tool call is not an object")
        turn.calls.append(call_of(call.get("id"), inner.get("name"), inner.get("arguments", inner.get("input"))))
    content: Any = item.get("content") or item.get("parts")
    texts = []
    thoughts = []
    has_results = False
    for part in content if isinstance(content, list) else [content]:
        kind, meaning = _kind_of(part)
        body = part[kind] if meaning in ("call", "result") and isinstance(part.get(kind), dict) else part
        if meaning == "call":
            call_id = _first(body, "id", "toolCallId", "toolUseId", "call_id")
            name = _first(body, "name", "toolName")
            turn.calls.append(call_of(call_id, name, _first(body, "input", "arguments", "args")))
            if name is None:
                turn.unread.append(kind)
        elif meaning == "result":
            has_results = True
            yield _result(body)
        elif meaning == "thought" or (isinstance(part, dict) and part.get("thought") is True):
            thoughts.append(text_of(part.get(kind) or part))
        elif meaning != "nothing":  # A blob's content is its bytes.
            text = text_of(part)
            if not text and meaning == "text":
                text = string_at(part, kind)
            texts.append(text)
            if not meaning:
                turn.unread.append(kind)
    turn.text = "".join(texts)
    # Gateways give the same thinking both in the parts and in a field of the message.
    turn.reasoning = "".join(thoughts) or turn.reasoning
    if turn.role == "assistant" and not turn.calls:  # What the model wrote may be under a key that we do not know.
        is_empty = _first(item, "content", "parts") is None and not turn.reasoning
        lists = (key for key, value in item.items() if value and isinstance(value, list))
        turn.unread += [key for key in lists if is_empty or _CALLS_KEY.search(key)]
    if turn.text or turn.calls or turn.reasoning or not has_results:
        yield turn
    elif turn.unread:
        yield Turn("", unread=turn.unread)


def _kind_of(part: Any) -> _PartKind:
    """Returns the part's kind. Gemini's and Bedrock's parts have no type, so one of their keys gives the kind."""
    if isinstance(part, list):
        return _PartKind("list", "")
    if not isinstance(part, dict):
        return _PartKind("text", "text")
    part_type = string_at(part, "type")
    names = [part_type] if part_type else [key for key, value in part.items() if value is not None]
    known = []
    for name in names:
        if match := _PART.fullmatch(name):
            known.append(_PartKind(name, match.lastgroup or ""))
    if not known:
        return _PartKind(text_of(names[0]), "") if names else _PartKind("", "nothing")
    kind = next((each for each in known if each.meaning != "nothing"), known[0])
    if kind.meaning in ("text", "thought") and not isinstance(_first(part, kind.name, "text", "content"), str | list):
        return _PartKind(kind.name, "")
    return kind


def _result(part: dict[str, Any]) -> Turn:
    """Returns the turn for a tool's result, which may be text, parts, text in a wrapper, or any JSON."""
    value = _first(part, "content", "response", "result", "output")
    failed = part.get("is_error") or part.get("isError") or string_at(value, "error")
    if isinstance(value, dict):
        inner = _first(value, "output", "content", "text", "value", "error")
        value = inner if isinstance(inner, str | list) else value
    is_parts = isinstance(value, list) and all(isinstance(each, str) or _is_part(each) for each in value)
    if not (is_parts or isinstance(value, str | None)):
        value = json.dumps(value, ensure_ascii=False)
    answers = text_of(_first(part, "tool_use_id", "toolCallId", "toolUseId", "id"))
    return Turn("tool", text_of(value), answers=answers, failed=bool(failed), unread=unread_in(value))


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and ("type" in value or bool(_kind_of(value).meaning))


def _first(entry: dict[str, Any], *keys: str) -> Any:
    return next((entry[key] for key in keys if entry.get(key) is not None), None)
