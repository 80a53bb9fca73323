"""Reads an OpenTelemetry span with GenAI attributes, as OTLP, Jaeger or an SDK's console writes it."""

import re
from typing import Any

from agspec_proto.chat.turns import decoded, list_at, string_at

_IDS = ("spanId", "span_id", "spanID")
_MODEL_CALLS = ("chat", "text_completion", "generate_content", "completion")
_NO_MODEL_CALL = re.compile(r"agent|workflow|tool|embed|retriev", re.IGNORECASE)


def is_span(entry: dict[str, Any]) -> bool:
    if entry.keys() & {"request", "response", "messages"}:  # A gateway's log may name its spans too.
        return False
    has_id = entry.keys() & _IDS or string_at(entry, "context", "span_id")
    is_timed = entry.keys() & {"attributes", "tags", "startTimeUnixNano"}
    return bool(has_id and is_timed) or any(key.startswith("gen_ai.") for key in _attributes(entry))


def as_observation(span: dict[str, Any]) -> dict[str, Any]:
    """Returns the span as a Langfuse observation, in which a model call has the type GENERATION.

    An agent's span does not count as a generation, since it repeats the messages of the calls under it.
    """
    found: dict[str, Any] = {}
    for holder in (span.get("context"), span):
        if isinstance(holder, dict):
            found |= holder
    for holder in (*list_at(span, "events"), span):
        found |= _attributes(holder)

    def first(*keys: str) -> Any:
        return next(filter(None, map(found.get, keys)), None)

    output = decoded(first("gen_ai.output.messages", "gen_ai.completion")) or _numbered(found, "gen_ai.completion.")
    messages = first("gen_ai.input.messages", "gen_ai.prompt") or _numbered(found, "gen_ai.prompt.")
    if isinstance(output, list) and str(found.get("gen_ai.request.choice.count", 1)) != "1":
        output = {"choices": [{"message": each} for each in output]}
    operation = first("gen_ai.operation.name", "llm.request.type")
    is_call = not _NO_MODEL_CALL.search(str(operation)) if output else operation in _MODEL_CALLS
    parents = (string_at(each, "spanID") for each in list_at(span, "references"))
    return {
        "type": "GENERATION" if is_call else "SPAN",
        "id": first(*_IDS),
        "traceId": first("traceId", "trace_id", "traceID"),
        "parentObservationId": first("parentSpanId", "parent_span_id", "parent_id") or next(parents, None),
        "startTime": first("startTimeUnixNano", "start_time_unix_nano", "startTime", "start_time", "timeUnixNano"),
        "sessionId": first("gen_ai.conversation.id", "session.id"),
        "model": first("gen_ai.request.model", "gen_ai.response.model"),
        "input": messages and {"messages": messages, "system": found.get("gen_ai.system_instructions")},
        "output": output,
    }


def _attributes(holder: Any) -> dict[str, Any]:
    plain = decoded(holder.get("attributes")) if isinstance(holder, dict) else None
    if isinstance(plain, dict):
        return plain
    return _pairs(list_at(holder, "attributes") or list_at(holder, "tags"))


def _pairs(pairs: list[Any]) -> dict[str, Any]:
    return {pair["key"]: _plain(pair.get("value")) for pair in pairs if string_at(pair, "key")}


def _plain(value: Any) -> Any:
    """Returns the bare value. OTLP wraps a value in an object that names its type, and writes integers as text."""
    if not isinstance(value, dict):
        return value
    for key, inner in value.items():
        match key.replace("_", "").lower():
            case "kvlistvalue":
                return _pairs(list_at(inner, "values"))
            case "arrayvalue":
                return list(map(_plain, list_at(inner, "values")))
            case "intvalue" if isinstance(inner, str) and inner[:20].removeprefix("-").isdecimal():
                return int(inner[:20])
            case "stringvalue" | "intvalue" | "doublevalue" | "boolvalue" | "bytesvalue":
                return inner
    return value or None


def _numbered(attributes: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    """Returns the messages that the earlier convention spreads over keys like `gen_ai.prompt.2.tool_calls.0.name`."""
    items: dict[str, dict[str, Any]] = {}
    for key, value in attributes.items():
        number, _, rest = key.removeprefix(prefix).partition(".")
        if key.startswith(prefix) and number.isdecimal():
            items.setdefault(number.zfill(9), {})[rest] = value
    return [item | {"tool_calls": _numbered(item, "tool_calls.")} for _, item in sorted(items.items())]
