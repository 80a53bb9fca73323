"""Reads the model calls among OpenTelemetry's spans and Langfuse's observations as a log of requests."""

import json
from dataclasses import dataclass, replace
from typing import Any

from agspec_core.offline.logs import otel
from agspec_core.offline.logs.messages import usual
from agspec_core.offline.logs.requests import Exchanges, response_in
from agspec_core.offline.logs.sameness import wording
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import conversations_of, decoded, list_at, string_at, text_of
from agspec_proto.files.json_data import SchemaError

_CONTAINERS = (
    *("resourceSpans", "scopeSpans", "resource_spans", "scope_spans", "instrumentationLibrarySpans", "spans"),
    *("resourceLogs", "scopeLogs", "logRecords", "batches", "data", "trace", "traces", "observations"),
)
_OTHER_TYPES = ("SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
_MAX_NESTING = 8


@dataclass(frozen=True)
class _Generation:
    start: tuple[float, str]
    """This sorts calls by start time, which a log gives as either a number or a date."""
    exchange: dict[str, Any]
    wording: list[str]
    """These are the replies' letters and digits, by which a call that is logged twice is recognised."""


class Spans:
    """Spans are collected before they are read, since exports come in any order and may hold a call twice."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._generations: dict[object, _Generation] = {}
        self._parents: dict[object, object] = {}
        self._unknown_types: list[str] = []
        self._without_reply: set[object] = set()
        self._without_prompt: set[object] = set()

    def takes(self, entry: Any) -> bool:
        is_empty_batch = self._parents and isinstance(entry, dict) and entry.keys() & _CONTAINERS
        return bool(is_empty_batch or _observations(entry))

    def add(self, entry: Any) -> None:
        for each in _observations(entry):
            trace = _text(each, "traceId", "trace_id")
            id = _text(each, "id")
            key = (trace, id) if id else object()
            self._parents[key] = trace, _text(each, "parentObservationId", "parent_observation_id")
            kind = string_at(each, "type")
            if kind.upper() != "GENERATION":
                if kind.upper() not in _OTHER_TYPES and each.get("output"):
                    self._unknown_types.append(kind)
                continue
            request = _request(each.get("input"))
            response = _response(each.get("output"))
            replies = response_in(response).replies()
            if not replies:
                self._without_reply.add(key)
                continue
            if not each.get("input"):
                self._without_prompt.add(key)
            conversations_of(request)  # The input is parsed early, to report a mistake with its line.
            request["model"] = _text(each, "model", "providedModelName", "provided_model_name")
            exchange = {"request": request, "response": response, "session": _text(each, "sessionId", "session_id")}
            start = _text(each, "startTime", "start_time")
            order = (float(start), "") if start.isdecimal() else (0, start)
            self._generations[key] = _Generation(order, exchange, list(map(wording, replies.values())))

    def finish(self) -> list[Trajectory]:
        if self._parents and not self._generations:
            raise SchemaError(
                "no span is a model call with its messages. Turn on their capture (often with "
                "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT), or use the setting `record`, or ATIF"
            )
        # A framework and the client under it may each report the same call, and only one of them its messages.
        nested = [(outer, key) for key in self._generations for outer in self._ancestors(key)]
        wordings = {key: each.wording for key, each in self._generations.items()}
        wrappers = {outer for outer, key in nested if wordings.get(outer) == wordings[key]}
        missing = self._without_reply - wordings.keys() - {outer for outer, _ in nested}
        exchanges = Exchanges(self._name)
        for key, generation in sorted(self._generations.items(), key=lambda item: item[1].start):
            if key not in wrappers:
                exchanges.add(generation.exchange)
        unread = ["model call without its reply" for key in missing if self._parents[key] not in wordings]
        unread += ["model call without its prompt"] * len(self._without_prompt) + self._unknown_types
        found = exchanges.finish()
        return [replace(first, unread=(*first.unread, *unread)) for first in found[:1]] + found[1:]

    def _ancestors(self, key: object) -> list[object]:
        found = [key]
        while len(found) <= _MAX_NESTING:
            parent = self._parents.get(found[-1])
            if parent is None or parent in found:
                break
            found.append(parent)
        return found[1:]


def _observations(entry: Any, depth: int = 0) -> list[dict[str, Any]]:
    if not isinstance(entry, dict) or depth > _MAX_NESTING:
        return []
    if otel.is_span(entry):
        return [otel.as_observation(entry)]
    kind = string_at(entry, "type")
    if kind.upper() == "GENERATION" or (kind.isupper() and entry.keys() & {"traceId", "trace_id"}):
        return [entry]
    inner = (each for key in _CONTAINERS if key in entry for each in list_at(entry, key) or [entry[key]])
    return [found for each in inner for found in _observations(each, depth + 1)]


def _text(entry: dict[str, Any], *keys: str) -> str:
    return next((text_of(str(entry[key])) for key in keys if entry.get(key)), "")


def _request(logged: Any) -> dict[str, Any]:
    """Returns a request's body. Integrations log the whole request, its messages, or a text."""
    value = decoded(logged)
    body = value if isinstance(value, dict) else {"messages": value}
    items = decoded(next(filter(None, map(body.get, ("messages", "contents", "input", "prompt"))), [value]))
    if not (isinstance(items, list) and any(string_at(item, "role") for item in items)):
        items = [{"role": "user", "content": items if isinstance(items, str) else json.dumps(items)}]
    # LangChain lists the tools' schemas after the messages.
    messages = [usual(item) for item in items if string_at(item, "content", "type") != "function"]
    return {"messages": messages, "system": decoded(body.get("system") or body.get("instructions"))}


def _response(logged: Any) -> Any:
    """Returns a response's body. Integrations log the whole response, its choice, its message, its parts, or a text."""
    value = decoded(logged)
    if list_at(value, "choices") or list_at(value, "output"):
        return value
    items = list_at(value, "candidates") or (value if isinstance(value, list) else [value])
    return {"output": [_message(item) for item in items if item and item not in ("None", "null")]}


def _message(item: Any) -> Any:
    if not isinstance(item, dict):
        return {"content": item}
    if inner := next((item[key] for key in ("message", "content") if string_at(item, key, "role")), None):
        return usual(inner)
    is_message = item.keys() & {"role", "call_id", "summary", "tool_calls", "parts"}
    return usual(item) if is_message or ("content" in item and "type" not in item) else {"content": [item]}
