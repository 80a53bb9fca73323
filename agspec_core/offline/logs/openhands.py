"""Reads the events of OpenHands 0.x and its SDK from a saved conversation's folder, a list or a benchmark's output."""

import re
from pathlib import Path
from typing import Any

from agspec_core.offline.logs.conversation import Conversation, logged_call
from agspec_core.offline.logs.requests import response_in
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import Turn, list_at, string_at, text_of, unread_in
from agspec_proto.files.json_data import SchemaError, field, json_values
from agspec_proto.files.text import FileError, read_text

_EVENT_FILE = re.compile(r"(?:event-)?(\d{1,9})(?:-.*)?\.json(\.gz)?")


def event_files(folder: Path) -> list[Path]:
    """Returns the event files in order. `folder` is a conversation's folder, or the `events` folder in it."""
    paths = [*folder.glob("*" if folder.name == "events" else "event-*"), *folder.glob("events/*")]
    numbered = []
    for path in paths:
        if match := _EVENT_FILE.fullmatch(path.name):
            numbered.append((int(match[1]), path))
    return [path for _, path in sorted(numbered)]


def saved_model(source: Path) -> str:
    """Returns the model in the state that is saved beside the events, since events do not name it."""
    state = (source.parent if source.name == "events" else source) / "base_state.json"
    try:
        return next(
            (string_at(value, "agent", "llm", "model") for _, value in json_values(state, read_text(state))), ""
        )
    except FileError:
        return ""


def is_event(entry: Any) -> bool:
    return any(string_at(entry, key) for key in ("kind", "action", "observation")) and "source" in entry


def takes(entry: dict[str, Any]) -> bool:
    """Returns whether `entry` holds a whole run's list of events, which `parse` can read."""
    return any(map(is_event, _events_of(entry)[:1]))


def parse(entry: Any, name: str) -> list[Trajectory]:
    model = string_at(entry, "metadata", "llm", "model") or string_at(entry, "metadata", "llm_config", "model")
    events = Events(string_at(entry, "instance_id") or name, model)
    for number, event in enumerate(_events_of(entry), 1):
        try:
            events.add(event)
        except SchemaError as error:
            raise SchemaError(f"event {number}: {error}") from error
    return events.finish()


def _events_of(entry: dict[str, Any]) -> list[Any]:
    """Returns a flat list of events. The earliest releases paired each action with its observation."""
    items = list_at(entry, "history") or list_at(entry, "trajectory") or list_at(entry, "events")
    return [event for item in items for event in (item if isinstance(item, list) else [item])]


class Events:
    """Builds one trajectory from events that are added one at a time."""

    def __init__(self, name: str, model: str = "") -> None:
        self._conversation = Conversation(name, model)
        self._response_id = ""

    def takes(self, entry: Any) -> bool:
        return is_event(entry)

    def add(self, event: Any) -> None:
        if field(event, "kind", str, ""):
            self._add_sdk_event(event)
        else:
            self._add_old_event(event)

    def finish(self) -> list[Trajectory]:
        return [self._conversation.finish()]

    def _add_sdk_event(self, event: Any) -> None:
        """Notes in `unread` the parts that it cannot read. Unmatched kinds are bookkeeping, which no model sees."""
        add = self._conversation.add
        call_id = string_at(event, "tool_call_id")
        for holder in (event.get("llm_message"), event.get("observation")):
            self._conversation.unread += unread_in(list_at(holder, "content"))
        self._conversation.unread += unread_in(event.get("thought"))
        match event["kind"]:
            case "SystemPromptEvent":
                add(Turn("system", text_of(event.get("system_prompt")) + text_of(event.get("dynamic_context"))))
            case "MessageEvent":
                message = field(event, "llm_message", dict)
                text = text_of(message.get("content")) + text_of(event.get("extended_content"))
                add(Turn(field(message, "role", str), text, reasoning=text_of(message.get("reasoning_content"))))
            case "ActionEvent":
                call = logged_call(field(event, "tool_call", dict), call_id)
                turn = Turn("assistant", text_of(event.get("thought")), [call], text_of(event.get("reasoning_content")))
                if self._is_same_response(string_at(event, "llm_response_id")):
                    self._conversation.continue_reply(turn)
                else:
                    add(turn)
            case "ObservationEvent":
                observation = field(event, "observation", dict)
                failed = bool(observation.get("is_error") or observation.get("exit_code"))
                text = text_of(observation.get("content") or observation.get("output"))
                add(Turn("tool", text, answers=call_id, failed=failed))
            case "AgentErrorEvent" | "UserRejectObservation":
                add(Turn("tool", text_of(event.get("error") or event.get("rejection_reason")), failed=True))
            case "Condensation" if summary := text_of(event.get("summary")):
                # The condenser's own prompt is not logged, so its summary counts only as an input.
                add(Turn("system", summary))
            case kind if {"llm_message", "tool_call", "observation"} & event.keys():
                raise SchemaError(f"an event of the unknown kind {kind!r} holds a message")

    def _add_old_event(self, event: Any) -> None:
        add = self._conversation.add
        action = string_at(event, "action")
        metadata = field(event, "tool_call_metadata", dict, {})
        arguments = field(event, "args", dict, {})
        if not action:
            if text := text_of(event.get("content")):
                add(Turn("tool", text, answers=string_at(metadata, "tool_call_id")))
        elif response := field(metadata, "model_response", dict, {}):
            reader = response_in(response)
            self._conversation.model = self._conversation.model or string_at(response, "model")
            if not self._is_same_response(reader.id):
                for reply in reader.replies().values():
                    add(reply, id=reader.id)
        elif action == "system" or (action == "message" and event.get("source") != "agent"):
            add(Turn("system" if action == "system" else "user", text_of(arguments.get("content"))))
        elif event.get("source") == "agent" and action not in ("null", "change_agent_state", "recall", "condensation"):
            # Without function calls, only the parts of the reply were kept.
            parts = (text_of(arguments.get(key)) for key in ("thought", "content", "command", "code"))
            add(Turn("assistant", "\n".join(filter(None, parts))))

    def _is_same_response(self, id: str) -> bool:
        """Notes the response's id, and returns whether it repeats. Parallel tool calls get an event each."""
        is_same = bool(id) and id == self._response_id
        self._response_id = id
        return is_same
