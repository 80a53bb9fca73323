"""Reads gateways' logs of requests with their responses. A request joins the session whose prompt it extends."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_core.text.views import File
from agspec_proto.chat import record as recorded
from agspec_proto.chat.replies import ReplyReader
from agspec_proto.chat.requests import PREDICTION_PATH, Request
from agspec_proto.chat.turns import Turn, decoded, list_at, reply_in, string_at
from agspec_proto.files.json_data import SchemaError
from agspec_proto.lineage import inputs
from agspec_proto.lineage.offers import Offers

_REQUEST_KEYS = ("request", "request_body", "proxy_server_request", "body", "kwargs", "input")
_RESPONSE_KEYS = ("response", "response_body", "original_response", "body", "body_raw", "output")
_SESSION_KEYS = ("session_id", "session", "sessionId")
# Only these options identify a request. A gateway adds fields that change with each call and that vLLM never got.
_INPUT_KEYS = ("system", "instructions", "tools", "prediction", "previous_response_id")
_TEMPLATE_END_BYTES = 64  # A chat template ends a prompt in a way that the next prompt need not repeat.


@dataclass
class _Session:
    conversation: Conversation
    prompts: dict[str, list[int]] = field(default_factory=dict)
    """Each agent role, such as `main`, has a hash for each turn of its last prompt and reply."""


class Response(ReplyReader):
    """Reads a response, and lists the kinds of parts that were not understood in its first reply's `unread`."""

    def __init__(self) -> None:
        super().__init__()
        self._kinds: list[str] = []

    def add(self, event: dict[str, Any]) -> None:
        super().add(event)
        whole = event.get("response") if self.is_done else event
        messages = [choice.get("message") for choice in list_at(event, "choices") if isinstance(choice, dict)]
        if items := list_at(whole, "output"):
            messages += items
        elif event.get("role") == "assistant":
            messages.append(event)
        if "content_block" in event:
            messages.append({"content": [event["content_block"]]})
        self._kinds += reply_in(filter(None, messages)).unread

    def replies(self) -> dict[int, Turn]:
        replies = super().replies()
        for reply in list(replies.values())[:1]:
            reply.unread = self._kinds[:]
        return replies


class Exchanges:
    """Only a response counts as a call of the model. Replies that a request resends are part of its prompt."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._offers = Offers(limit=math.inf)
        self._sessions: dict[str, _Session] = {}

    def takes(self, entry: Any) -> bool:
        """Returns whether the entry is a request with its response, or with an error, which `add` then skips."""
        body = request_in(entry) if isinstance(entry, dict) else None
        if body is None:
            return False
        if body is not entry:
            return any(key in entry for key in (*_RESPONSE_KEYS, "error") if key != "body")
        return "choices" in entry or isinstance(decoded(entry.get("response")), dict)

    def add(self, entry: Any) -> None:
        if entry.get("format") == recorded.FORMAT and entry.get("version") != recorded.VERSION:
            raise SchemaError(
                f"record format version {entry.get('version')!r}, but this release reads {recorded.VERSION}"
            )
        body = request_in(entry) or {}
        response = response_in(entry)
        try:
            request = Request.of(body)
        except (TypeError, AttributeError, OverflowError) as error:
            raise SchemaError("the request's prompt or parameters are not valid") from error
        if request.has_token_ids:
            return
        replies = response.replies()
        if not replies:
            return
        name = next(filter(None, (string_at(entry, key) for key in _SESSION_KEYS)), "")
        name = name or self._session_of(request, response.id, is_rendered=bool(entry.get("is_rendered")))
        model = string_at(entry, "served_model") or string_at(body, "model")
        session = self._sessions.setdefault(name, _Session(Conversation(name, model)))
        files = (File(PREDICTION_PATH, request.prediction),) if request.prediction else ()
        role = string_at(entry, "agspec_role") or "main"
        prompts = request.conversations or [[Turn("user", each.decode())] for each in request.prompts]
        for index, reply in replies.items():
            turns = prompts[min(max(index, 0) // request.samples, len(prompts) - 1)]
            hashes = list(map(_hash, turns))
            last = session.prompts.get(role, [])
            known = len(last) if hashes[: len(last)] == last else 0
            session.conversation.resend(turns, known, role)
            session.conversation.add(reply, role, response.id, files)
            session.prompts[role] = [*hashes, _hash(reply)]

    def finish(self) -> list[Trajectory]:
        return [session.conversation.finish() for session in self._sessions.values()]

    def _session_of(self, request: Request, response_id: str, *, is_rendered: bool) -> str:
        """Returns the name of the session that a request without an id continues, or a new name."""
        request = replace(request, options={key: request.options.get(key) for key in _INPUT_KEYS})
        hashes = inputs.hashes(request, "", self._offers.prompt_ends() if request.prompts else ())
        name = self._offers.claim(hashes.earlier) or f"{self._name}#{len(self._sessions) + 1}"
        if is_rendered:  # The log has the prompt as text, with the chat template already applied.
            request = replace(request, prompts=[each[:-_TEMPLATE_END_BYTES] or each for each in request.prompts])
            hashes = inputs.hashes(request, "")
        self._offers.offer(name, [hashes.whole, inputs.response_hash("", response_id)], inputs.ends_of(request))
        return name


def _hash(turn: Turn) -> int:
    return hash((turn.role, turn.text, *((call.name, call.arguments) for call in turn.calls)))


def request_in(entry: Any, depth: int = 0) -> dict[str, Any] | None:
    """Returns the request's body, which may be the entry itself or nested in it, or None if there is none."""
    entry = decoded(entry)
    if isinstance(entry, list) and depth and any(string_at(item, "role") for item in entry[:1]):
        return {"messages": entry}
    if not isinstance(entry, dict) or depth > 2:
        return None
    inner = (request_in(entry[key], depth + 1) for key in _REQUEST_KEYS if key in entry and key != "input")
    if found := next(filter(None, inner), None):
        return found
    # Tracing tools call the request `input` and the response `output`.
    if not depth and isinstance(decoded(entry.get("output")), dict):
        return request_in(entry.get("input"), 1)
    return entry if any(map(entry.get, ("messages", "input", "prompt"))) else None


def response_in(entry: Any, depth: int = 0) -> Response:
    """Returns the response in the entry, whole or streamed. It has no replies if none is found."""
    reader = Response()
    entry = decoded(entry)
    if isinstance(entry, str) and "data:" in entry:
        reader.feed(entry.encode(errors="replace"), is_last=True)
    elif isinstance(entry, list):  # A list holds the events of a stream.
        for event in filter(lambda each: isinstance(each, dict), entry):
            reader.add(event)
    elif isinstance(entry, dict):
        reader.add(entry)
        inner = (response_in(entry[key], depth + 1) for key in _RESPONSE_KEYS if key in entry and depth < 2)
        return next((each for each in itertools.chain([reader], inner) if each.replies()), reader)
    return reader
