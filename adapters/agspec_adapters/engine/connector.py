"""Makes an engine's slow calls to the sidecar, which are connecting and sending prompts, on threads of their own."""

import enum
import queue
import threading
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc

from agspec_adapters.engine.connection import Connection, EngineRefusedError
from agspec_adapters.failures import Failures, describe
from agspec_proto.tags import Tags
from agspec_proto.v1.engine_pb2 import RegisterEngineRequest

_SENDERS = 4
_RETRY_S = 0.25
_REFUSED_RETRY_S = 5.0  # Retries are rare, because a registration carries the whole tokenizer.
_BAD_PROMPT_CODES = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)


class StartState(enum.Enum):
    QUEUED = enum.auto()
    DONE = enum.auto()
    FAILED = enum.auto()


@dataclass
class Start:
    """Holds a request's prompt while it is on its way to one connection."""

    connection: Connection
    request_id: int
    tags: Tags
    prompt: Sequence[int]
    state: StartState = StartState.QUEUED


class Connector:
    def __init__(self, socket: Path, registration: RegisterEngineRequest, failures: Failures) -> None:
        """Makes the first attempt to connect before returning, so that a sidecar's refusal stops the start-up."""
        self.connection: Connection | None = None
        self._lock = threading.Lock()
        # Each of the sidecar's indexes has a queue, whose first prompt is being sent or has its key in `_ready`.
        self._waiting: dict[Hashable, deque[Start]] = {}
        self._ready: queue.SimpleQueue[Hashable | None] = queue.SimpleQueue()
        self._socket = socket
        self._registration = registration
        self._failures = failures
        self._closed = threading.Event()
        self._connect()
        self._thread = threading.Thread(target=self._run, name="agspec-connector", daemon=True)
        self._thread.start()
        for _ in range(_SENDERS):
            threading.Thread(target=self._send_prompts, name="agspec-prompts", daemon=True).start()

    def send(self, start: Start) -> None:
        """Queues a prompt. A long one holds up only the prompts for the same index, which mostly repeat it."""
        # A group of sessions shares an index. Otherwise each session, which its secret names, has its own.
        key = start.tags.group or start.tags.secret or start.request_id
        with self._lock:
            self._waiting.setdefault(key, deque()).append(start)
            if len(self._waiting[key]) == 1:
                self._ready.put(key)

    def close(self) -> None:
        self._closed.set()
        for _ in range(_SENDERS):
            self._ready.put(None)
        if connection := self.connection:
            connection.close()
        self._thread.join(timeout=1)

    def _connect(self) -> None:
        try:
            self.connection = Connection(self._socket, self._registration, self._failures)
        except EngineRefusedError:
            raise
        except Exception as error:
            if isinstance(error, grpc.Call) and error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise EngineRefusedError(f"the sidecar at {self._socket} says: {error.details()}") from None
            self._failures.add("no sidecar", f"none answers at {self._socket}: {describe(error)}")

    def _run(self) -> None:
        while not self._closed.is_set():
            if connection := self.connection:
                while connection.is_open and not self._closed.wait(_RETRY_S / 5):
                    pass
                if not self._closed.is_set():
                    self._failures.add("sidecar lost", "the connection ended")
                self.connection = None
                connection.close()
            if self._closed.wait(_RETRY_S):
                return
            try:
                self._connect()
            except EngineRefusedError as error:
                self._failures.add("engine refused", str(error))
                self._closed.wait(_REFUSED_RETRY_S)
        if self.connection:
            self.connection.close()

    def _send_prompts(self) -> None:
        while (key := self._ready.get()) is not None:
            start = self._waiting[key][0]
            if start.connection.is_open:
                try:
                    self._send_prompt(start)
                except Exception as error:
                    if start.connection.is_open and not self._closed.is_set():
                        self._failures.add("sidecar lost", error)
                    start.connection.close()
            with self._lock:
                self._waiting[key].popleft()
                if self._waiting[key]:
                    self._ready.put(key)
                else:
                    del self._waiting[key]

    def _send_prompt(self, start: Start) -> None:
        """A prompt that cannot be sent costs its own request's drafts, not the connection."""
        try:
            start.connection.start_request(start.request_id, start.tags, start.prompt)
            start.state = StartState.DONE
        except (OverflowError, ValueError, grpc.RpcError) as error:
            if isinstance(error, grpc.RpcError) and error.code() not in _BAD_PROMPT_CODES:
                raise
            self._failures.add("prompt not sent", error)
            start.state = StartState.FAILED
        start.prompt = ()
