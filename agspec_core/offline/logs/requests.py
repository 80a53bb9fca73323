"""Logs of requests with their responses, as gateways write them. Sessions are found as the middleware finds them."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_core.records import ShapeError
from agspec_proto.chat import proofs
from agspec_proto.chat import record as recorded
from agspec_proto.chat.offers import Offers
from agspec_proto.chat.replies import ReplyReader
from agspec_proto.chat.requests import Request
from agspec_proto.chat.turns import Turn, decoded, string_at

_REQUEST_KEYS = ("request", "request_body", "proxy_server_request", "body", "kwargs", "input")
_RESPONSE_KEYS = ("response", "response_body", "original_response", "body", "body_raw", "output")
_SESSION_KEYS = ("session_id", "session", "sessionId")
_TEMPLATE_END_BYTES = 64  # A chat template ends a prompt in a way that the next prompt need not repeat.


@dataclass
class _Session:
    conversation: Conversation
    histories: dict[str, list[int]] = field(default_factory=dict)
    """By role, a hash of each turn of its last prompt and reply."""


class Exchanges:
    """Only a response counts as a call of the model. Replies that a request resends are part of its prompt."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._offers = Offers(limit=math.inf)
        self._sessions: dict[str, _Session] = {}

    def takes(self, record: Any) -> bool:
        """A request whose response is an error is taken too, and counts for nothing."""
        if not isinstance(record, dict) or (body := request_in(record)) is None:
            return False
        if body is not record:
            return any(key in record for key in (*_RESPONSE_KEYS, "error") if key != "body")
        return "choices" in record or isinstance(decoded(record.get("response")), dict)

    def add(self, record: Any) -> None:
        if record.get("format") == recorded.FORMAT and record.get("version") != recorded.VERSION:
            raise ShapeError(
                f"record format version {record.get('version')!r}, but this release reads {recorded.VERSION}"
            )
        body, response = request_in(record) or {}, _response_in(record)
        try:
            request = Request.of(body)
        except (TypeError, AttributeError, OverflowError) as error:
            raise ShapeError("the request's prompt or parameters are not valid") from error
        if request.has_token_ids or not (replies := response.replies()):
            return
        name = next(filter(None, (string_at(record, key) for key in _SESSION_KEYS)), "")
        claimed, _ = self._offers.claim(
            request.claimed("", self._offers.prompt_ends() if request.prompts else []).all()
        )
        name = name or claimed or f"{self._name}#{len(self._sessions) + 1}"
        session = self._sessions.setdefault(name, _Session(Conversation(name, string_at(body, "model"))))
        role = string_at(record, "agspec_role") or "main"
        histories = request.conversations or [[Turn("user", each.decode())] for each in request.prompts]
        for index, reply in replies.items():
            turns = histories[min(max(index, 0) // request.samples, len(histories) - 1)]
            hashes, last = list(map(_hash, turns)), session.histories.get(role, [])
            session.conversation.resend(turns, len(last) if hashes[: len(last)] == last else 0, role)
            session.conversation.add(reply, role, response.id)
            session.histories[role] = [*hashes, _hash(reply)]
        stems = [each[:-_TEMPLATE_END_BYTES] for each in request.prompts if record.get("is_rendered")]
        if stems:
            self._offers.offer(name, [proofs.proof("", stems[0])], [proofs.prompt_end(stems[0], len(stems[0]))])
        else:
            offered, ends = request.offered("", response)
            self._offers.offer(name, offered.all(), ends)

    def finish(self) -> list[Trajectory]:
        return [session.conversation.finish() for session in self._sessions.values()]


def _hash(turn: Turn) -> int:
    return hash((turn.role, turn.text, *((call.name, call.arguments) for call in turn.calls)))


def request_in(record: Any, depth: int = 0) -> dict[str, Any] | None:
    record = decoded(record)
    if isinstance(record, list) and depth and any(string_at(item, "role") for item in record[:1]):
        return {"messages": record}
    if not isinstance(record, dict) or depth > 2:
        return None
    inner = (request_in(record[key], depth + 1) for key in _REQUEST_KEYS if key in record and key != "input")
    if found := next(filter(None, inner), None):
        return found
    if not depth and isinstance(decoded(record.get("output")), dict):  # Tracing tools' names for the two.
        return request_in(record.get("input"), 1)
    return record if any(map(record.get, ("messages", "input", "prompt"))) else None


def _response_in(record: Any, depth: int = 0) -> ReplyReader:
    reader, record = ReplyReader(), decoded(record)
    if isinstance(record, str) and "data:" in record:
        reader.feed(record.encode(errors="replace"), is_last=True)
    elif isinstance(record, list):  # The events of a stream.
        for event in filter(lambda each: isinstance(each, dict), record):
            reader.add(event)
    elif isinstance(record, dict):
        reader.add(record)
        inner = (_response_in(record[key], depth + 1) for key in _RESPONSE_KEYS if key in record and depth < 2)
        return next((each for each in itertools.chain([reader], inner) if each.replies()), reader)
    return reader
