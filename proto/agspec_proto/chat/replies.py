"""Reads the replies in a response of OpenAI's or Anthropic's APIs, streamed or not."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

from agspec_proto.chat.turns import Turn, call_of, list_at, reply_in, string_at, text_of

_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")


@dataclass
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


@dataclass
class _Choice:
    """One reply, kept in pieces so that they are joined only once."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: dict[object, _PartialCall] = field(default_factory=dict)

    def add(self, turn: Turn) -> None:
        self.text.append(turn.text)
        self.reasoning.append(turn.reasoning)
        for call in turn.calls:
            self.calls[object()] = _PartialCall(call.id, call.name, [call.arguments])

    def add_to_call(self, key: object, id: str, name: str, arguments: str) -> None:
        call = self.calls.setdefault(key, _PartialCall())
        call.id = call.id or id
        call.name = call.name or name
        call.arguments.append(arguments)

    def turn(self) -> Turn:
        calls = [call_of(call.id, call.name, "".join(call.arguments)) for call in self.calls.values()]
        return Turn("assistant", "".join(self.text), calls, "".join(self.reasoning))


class ReplyReader:
    """Reads a response piece by piece. No piece is parsed twice, so a long stream never needs one long pause."""

    def __init__(self) -> None:
        self.id = ""
        self.is_done = False
        """This flag is set once a stream has given its last event."""
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)
        self._framing: Literal["unknown", "whole", "stream"] = "unknown"
        self._unread = bytearray()

    @property
    def unread_bytes(self) -> int:
        return len(self._unread)

    def feed(self, data: bytes, *, is_last: bool = False) -> None:
        self._unread += data
        if self._framing == "unknown":
            start = self._unread[:64].lstrip()
            if start:
                self._framing = "whole" if start.startswith(b"{") else "stream"
        if self._framing == "stream" and (is_last or b"\n" in data):
            if is_last:
                self._unread += b"\n"
            *lines, self._unread = self._unread.split(b"\n")
            for event in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                if event.startswith(b"{"):
                    self.add(json.loads(event))
                self.is_done |= event == b"[DONE]"
        elif is_last and self._unread:
            self.add(json.loads(self._unread))

    def add(self, event: dict[str, Any]) -> None:
        """Reads a whole response, or one event of a stream."""
        kind = string_at(event, "type")
        self.is_done |= kind in _LAST_EVENTS
        if kind in _LAST_EVENTS and isinstance(event.get("response"), dict):
            event = event["response"]
        self.id = self.id or string_at(event, "id") or string_at(event, "message", "id")
        if kind == "content_block_start" and string_at(event, "content_block", "type") == "tool_use":
            call_id = string_at(event, "content_block", "id")
            name = string_at(event, "content_block", "name")
            self._choices[0].add_to_call(str(event.get("index")), call_id, name, "")
        elif kind == "content_block_delta" and string_at(event, "delta", "type") == "input_json_delta":
            self._choices[0].add_to_call(str(event.get("index")), "", "", string_at(event, "delta", "partial_json"))
        elif kind in ("content_block_start", "content_block_delta"):
            block = event.get("content_block") or event.get("delta")
            self._choices[0].add(Turn("assistant", string_at(block, "text"), reasoning=string_at(block, "thinking")))
        elif items := list_at(event, "output"):
            self._choices[0].add(reply_in(items))
        elif event.get("role") == "assistant":
            self._choices[0].add(reply_in([event]))
        for number, choice in enumerate(list_at(event, "choices")):
            if isinstance(choice, dict):
                index = choice.get("index")
                self._add_choice(self._choices[index if isinstance(index, int) else number], choice)

    def replies(self) -> dict[int, Turn]:
        """Returns each choice's reply so far, by the choice's index."""
        return {index: choice.turn() for index, choice in sorted(self._choices.items())}

    def _add_choice(self, into: _Choice, choice: dict[str, Any]) -> None:
        delta = choice.get("delta")
        if isinstance(delta, dict):
            into.text.append(text_of(delta.get("content")))
            into.reasoning.append(text_of(delta.get("reasoning_content") or delta.get("reasoning")))
            for call in list_at(delta, "tool_calls"):
                name = string_at(call, "function", "name")
                arguments = string_at(call, "function", "arguments")
                key = str(call.get("index")) if isinstance(call, dict) else ""
                into.add_to_call(key, string_at(call, "id"), name, arguments)
        else:
            into.add(reply_in([choice.get("message") or {"content": choice.get("text")}]))
