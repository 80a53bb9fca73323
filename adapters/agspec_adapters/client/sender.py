"""The thread that carries one session's events to the sidecar, through any outage."""

import atexit
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

import grpc

from agspec_adapters.client.outbox import Event, Outbox
from agspec_adapters.failures import Failures
from agspec_proto.endpoints import Remote, connect, metadata
from agspec_proto.tags import session_id
from agspec_proto.v1 import sessions_pb2 as pb
from agspec_proto.v1.sessions_pb2_grpc import SessionServiceStub

_RETRY_S = 0.5
_CALL_TIMEOUT_S = 2.0
_EXIT_WAIT_S = 1.0
_WANTS_TEXT_AGAIN = grpc.StatusCode.NOT_FOUND, grpc.StatusCode.CANCELLED

_running: set["Sender"] = set()


class Sender:
    def __init__(self, address: Path | Remote, opening: pb.OpenSessionRequest, failures: Failures) -> None:
        self._address = address
        self._opening = opening
        self._metadata = metadata(address, session_id(opening.group or opening.secret))
        self._failures = failures
        self._changed = threading.Condition()  # Guards the three fields below.
        self._outbox = Outbox()
        self._stub: SessionServiceStub | None = None  # Set while the session is open at the sidecar.
        self._closed = False
        self._cancel_stream: Callable[[], bool] = lambda: False
        self._thread = threading.Thread(target=self._run, name="agspec-client", daemon=True)

    def start(self) -> None:
        self._thread.start()
        _running.add(self)
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    def put(self, event: Event) -> None:
        with self._changed:
            dropped = 0 if self._closed else self._outbox.put(event)
            self._changed.notify_all()
        for _ in range(dropped):
            self._failures.add("event dropped", "it is too large, or the queue is full")

    def use_diffs(self) -> bool:
        """Returns whether that is news. It reaches the sidecar before the next event."""
        is_news = self._opening.edit_format != pb.EDIT_FORMAT_DIFF
        self._opening.edit_format = pb.EDIT_FORMAT_DIFF
        return is_news

    def wait_indexed(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._stub and not self._outbox.unsent), timeout_s)
            stub = None if self._closed or self._outbox.unsent else self._stub
        if stub is None:
            return False
        request = pb.WaitIndexedRequest(secret=self._opening.secret)
        stub.WaitIndexed(request, timeout=deadline - time.monotonic(), metadata=self._metadata)
        return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._cancel_stream()

    def join(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def _run(self) -> None:
        while True:
            try:
                with connect(self._address) as channel:
                    self._serve(SessionServiceStub(channel))
            except Exception as error:
                code = error.code() if isinstance(error, grpc.Call) else None
                if not self._closed and code not in _WANTS_TEXT_AGAIN:
                    self._failures.add(f"no sidecar at {self._address}", error)
            with self._changed:
                self._stub = None
                self._outbox.resend()
                if self._changed.wait_for(lambda: self._closed, _RETRY_S):
                    self._outbox = Outbox()
                    break
        _running.discard(self)

    def _serve(self, stub: SessionServiceStub) -> None:
        edit_format = self._opening.edit_format
        stub.OpenSession(self._opening, timeout=_CALL_TIMEOUT_S, metadata=self._metadata)
        requests: queue.SimpleQueue[pb.StreamEventsRequest | None] = queue.SimpleQueue()
        try:
            stream = stub.StreamEvents(iter(requests.get, None), metadata=self._metadata)
            self._cancel_stream = stream.cancel
            with self._changed:
                self._stub = stub
                self._changed.notify_all()
            # An idle stream must notice a restart too, so that the files are back for the next call.
            if stream.add_callback(self._on_stream_end):
                while event := self._next_event():
                    if edit_format != self._opening.edit_format:
                        edit_format = self._opening.edit_format
                        stub.OpenSession(self._opening, timeout=_CALL_TIMEOUT_S, metadata=self._metadata)
                    requests.put(self._request(event))
                    refusal = next(stream).refusal
                    if refusal:
                        self._failures.add("event refused", refusal)
                    with self._changed:
                        self._outbox.mark_sent(event)
                        self._changed.notify_all()
        finally:
            requests.put(None)
            if self._closed:
                stub.CloseSession(
                    pb.CloseSessionRequest(secret=self._opening.secret),
                    timeout=_CALL_TIMEOUT_S,
                    metadata=self._metadata,
                )

    def _next_event(self) -> Event | None:
        """None once the session is closed or the stream has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._stub is None or self._outbox.unsent)
            return None if self._closed or self._stub is None else self._outbox.unsent[0]

    def _on_stream_end(self) -> None:
        with self._changed:
            self._stub = None
            self._changed.notify_all()

    def _request(self, event: Event) -> pb.StreamEventsRequest:
        request = pb.StreamEventsRequest(secret=self._opening.secret)
        body = getattr(request, event.kind)
        if event.text:
            body.text = valid_unicode(event.text)
        setattr(body, "command" if event.kind == "tool_output" else "path", valid_unicode(event.origin))
        return request


def valid_unicode(text: str) -> str:
    """Output that was decoded with `surrogateescape` cannot go into a protobuf string."""
    return text.encode(errors="replace").decode()


def _close_all() -> None:
    senders = list(_running)
    for sender in senders:
        sender.close()
    deadline = time.monotonic() + _EXIT_WAIT_S
    for sender in senders:
        sender.join(max(0.0, deadline - time.monotonic()))
