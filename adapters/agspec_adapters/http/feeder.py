"""Sends requests' tool results to the sidecar, from threads of its own.

Every request repeats its earlier turns, so the feeder keeps no text for a restarted sidecar. It only remembers which
results it has sent.
"""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from agspec_adapters.failures import Failures
from agspec_adapters.http.fair_queue import FairQueue, Job
from agspec_proto.chat.requests import PREDICTION_PATH, Request
from agspec_proto.chat.results import NewResults
from agspec_proto.endpoints import MAX_EVENT_CHARS, connect
from agspec_proto.tags import Tags, is_secret
from agspec_proto.v1 import sessions_pb2 as pb
from agspec_proto.v1.sessions_pb2_grpc import SessionServiceStub

_THREADS = 4
_MAX_QUEUED_CHARS = 128 << 20
_MAX_SESSIONS = 10_000
_TIMEOUT_S = 60.0
_SESSION_ENDED = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.NOT_FOUND)


@dataclass(frozen=True)
class Formats:
    tool_parser: str
    tool_call: pb.ToolCallFormat.ValueType
    edit: pb.EditFormat.ValueType


@dataclass
class _Feed:
    tags: Tags
    results: NewResults = field(default_factory=NewResults)


class Feeder:
    def __init__(self, socket: Path, formats: Formats, failures: Failures) -> None:
        self._socket = socket
        self._formats = formats
        self._failures = failures
        self._queue = FairQueue(_THREADS, _MAX_QUEUED_CHARS, "agspec-feeder")
        self._lock = threading.Lock()
        self._feeds: OrderedDict[tuple[str, str], _Feed] = OrderedDict()  # The key is a secret and a cache salt.
        self._stub: SessionServiceStub | None = None

    def put(self, tags: Tags, request: Request, size: int) -> None:
        """Queues the request's text. `size` is the length of its body, which stays in memory until it has been read."""
        key = tags.secret, tags.cache_salt
        with self._lock:
            feed = self._feeds.setdefault(key, _Feed(tags))
            self._feeds.move_to_end(key)
            if len(self._feeds) > _MAX_SESSIONS:
                self._feeds.popitem(last=False)
        self._enqueue(feed, functools.partial(self._read, feed, tags, request), size, len(request.prediction))

    def close(self, tags: Tags) -> None:
        """Closes the session, once every request that was queued for it has been read."""
        with self._lock:
            feed = self._feeds.pop((tags.secret, tags.cache_salt), _Feed(tags))
        closing = pb.CloseSessionRequest(secret=tags.secret)
        self._enqueue(feed, lambda: self._connected().CloseSession(closing, timeout=_TIMEOUT_S), 0, 0)

    def _enqueue(self, feed: _Feed, call: Callable[[], object], size: int, work: int) -> None:
        """The call holds `size` characters while it waits, and sends `work`, by which sessions take turns."""

        def run() -> None:
            try:
                call()
            except Exception as error:
                feed.results = NewResults()  # The next request sends all results again.
                code = error.code() if isinstance(error, grpc.Call) else None
                if code not in _SESSION_ENDED:
                    self._failures.add("tool results not sent", error)
                    self._stub = None  # A new channel has no back-off.

        if not self._queue.put(feed.tags.secret, Job(run, size, work)):
            self._failures.add("tool results not sent", "the sidecar is not keeping up")

    def _read(self, feed: _Feed, tags: Tags, request: Request) -> None:
        opened = self._connected().OpenSession(self._opening(tags, request), timeout=_TIMEOUT_S)
        if opened.needs_text:
            feed.results = NewResults()
        if request.prediction:
            # Sent as an edited file, a prediction replaces the previous one, and ranks above older copies of its lines.
            text = request.prediction[: MAX_EVENT_CHARS - len(PREDICTION_PATH)]
            edit = pb.FileEdited(path=PREDICTION_PATH, text=text)
            self._send(pb.StreamEventsRequest(**_session_fields(tags), file_edited=edit))
        new_results = (result for turns in request.conversations for result in feed.results.take(turns))
        for result in new_results:
            if len(result.text) > MAX_EVENT_CHARS:
                self._failures.add("tool result too large", f"the limit is {MAX_EVENT_CHARS} characters")
            else:
                event = pb.StreamEventsRequest(**_session_fields(tags), tool_output=pb.ToolOutput(**vars(result)))
                self._enqueue(feed, functools.partial(self._send, event), len(result.text), len(result.text))

    def _opening(self, tags: Tags, request: Request) -> pb.OpenSessionRequest:
        return pb.OpenSessionRequest(
            **_session_fields(tags),
            group=tags.group if is_secret(tags.group) else "",
            edit_format=self._formats.edit,
            tool_call_format=self._formats.tool_call,
            tool_parser=self._formats.tool_parser if request.tools else "",
        )

    def _send(self, event: pb.StreamEventsRequest) -> None:
        for answer in self._connected().StreamEvents(iter([event]), timeout=_TIMEOUT_S):
            if answer.refusal:
                self._failures.add("tool result refused", answer.refusal)

    def _connected(self) -> SessionServiceStub:
        # Another thread may clear `_stub` at any time.
        stub = self._stub or SessionServiceStub(connect(self._socket))
        self._stub = stub
        return stub


def _session_fields(tags: Tags) -> dict[str, Any]:
    return {"secret": tags.secret, "cache_salt": tags.cache_salt}
