"""The thread that does an engine's slow calls: connecting, and sending prompts."""

import contextlib
import enum
import queue
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc

from agspec_adapters.engine.connection import Connection
from agspec_adapters.failures import Failures
from agspec_proto.tags import Tags
from agspec_proto.v1.engine_pb2 import RegisterEngineRequest

_RETRY_S = 0.25
_REFUSED_RETRY_S = 5.0  # A registration carries the whole tokenizer.
_BAD_PROMPT_CODES = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)


class EngineRefusedError(Exception):
    """The sidecar runs, but cannot serve this engine."""


class StartState(enum.Enum):
    QUEUED = enum.auto()
    DONE = enum.auto()
    FAILED = enum.auto()


@dataclass
class Start:
    """A request on its way to one connection."""

    connection: Connection
    request_id: int
    tags: Tags
    prompt: Sequence[int]
    state: StartState = StartState.QUEUED


class Connector:
    def __init__(self, socket: Path, registration: RegisterEngineRequest, failures: Failures) -> None:
        """Makes the first attempt itself, so that a mismatch stops the engine at start-up."""
        self.connection: Connection | None = None
        self.starts: queue.SimpleQueue[Start | None] = queue.SimpleQueue()
        self._socket = socket
        self._registration = registration
        self._failures = failures
        self._closed = threading.Event()
        self._connect()
        self._thread = threading.Thread(target=self._run, name="agspec-connector", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self.starts.put(None)
        if connection := self.connection:
            connection.close()
        self._thread.join(timeout=1)

    def _connect(self) -> None:
        try:
            self.connection = Connection(self._socket, self._registration, self._failures)
        except Exception as error:
            if isinstance(error, grpc.Call) and error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise EngineRefusedError(f"the sidecar at {self._socket} says: {error.details()}") from None
            self._failures.add(f"no sidecar at {self._socket}", error)

    def _run(self) -> None:
        while not self._closed.is_set():
            if connection := self.connection:
                try:
                    self._send_prompts(connection)
                except Exception as error:
                    self._failures.add("sidecar lost", error)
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

    def _send_prompts(self, connection: Connection) -> None:
        while not self._closed.is_set():
            if not connection.is_open:
                raise ConnectionError("the step stream ended")
            with contextlib.suppress(queue.Empty):
                start = self.starts.get(timeout=_RETRY_S)
                if start and start.connection is connection:
                    self._send_prompt(start)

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
