"""A step reaches the sidecar over a plain Unix socket (the fast lane) or gRPC. Neither blocks past its time-out."""

import os
import queue
import select
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol

import grpc

from agspec_proto import lane
from agspec_proto.v1 import engine_pb2 as pb
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub

# A wait spins at first: the engine has nothing else to do, and waking from sleep would add tens of microseconds.
_SPIN_S = 0.0005


class Transport(Protocol):
    """ConnectionError or ValueError from any method means that the transport is broken for good."""

    def send(self, step: lane.Step) -> None: ...

    def receive(self, timeout_s: float) -> lane.Drafts | None:
        """Returns the next answer, or None if there is none in time."""

    def close(self) -> None: ...


class FastLane:
    def __init__(self, path: str, engine_id: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        self._unsent = lane.GREETING.pack(engine_id)
        self._received = bytearray()
        self._poll = select.poll()  # `select` fails on the high descriptors of a busy server.
        try:
            self._socket.connect(path)
        except OSError:
            self._socket.close()
            raise
        self._poll.register(self._socket, select.POLLIN)

    def send(self, step: lane.Step) -> None:
        self._unsent += lane.encode_step(step)
        self._flush()

    def receive(self, timeout_s: float) -> lane.Drafts | None:
        start = time.monotonic()
        while True:
            if self._unsent:
                self._flush()
            waited_s = time.monotonic() - start
            self._read(0 if waited_s < _SPIN_S else max(0.0, timeout_s - waited_s))
            drafts = lane.take_drafts(self._received)
            if drafts or waited_s >= timeout_s:
                return drafts
            os.sched_yield()  # The sidecar may be waiting for this core.

    def close(self) -> None:
        self._socket.close()

    def _read(self, timeout_s: float) -> None:
        ready = self._poll.poll(timeout_s * 1000)
        if not ready:
            return
        _, events = ready[0]
        if events != select.POLLOUT:
            chunk = self._socket.recv(1 << 16)
            if not chunk:
                raise ConnectionError("the sidecar closed the fast lane")
            self._received += chunk

    def _flush(self) -> None:
        try:
            sent = self._socket.send(self._unsent, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            sent = 0
        self._unsent = self._unsent[sent:]
        self._poll.modify(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))


class GrpcStream:
    def __init__(self, stub: EngineServiceStub, engine_id: int) -> None:
        self.ended = threading.Event()
        self._engine_id = engine_id
        self._requests: queue.SimpleQueue[pb.StepRequest | None] = queue.SimpleQueue()
        self._responses: queue.SimpleQueue[pb.StepResponse | None] = queue.SimpleQueue()
        self._call = stub.Step(iter(self._requests.get, None))
        # A gRPC read has no time-out of its own, so it gets a thread.
        threading.Thread(target=self._read, args=(self._call,), name="agspec-steps", daemon=True).start()

    def send(self, step: lane.Step) -> None:
        fields: dict[str, Any] = vars(step) | {"timing": step.timing._asdict(), "gain": step.gain._asdict()}
        self._requests.put(pb.StepRequest(engine_id=self._engine_id, **fields))

    def receive(self, timeout_s: float) -> lane.Drafts | None:
        try:
            response = self._responses.get(timeout=max(0.0, timeout_s))
        except queue.Empty:
            return None
        if response is None:
            self._responses.put(None)  # The next caller must not wait either.
            raise ConnectionError("the step stream ended")
        return lane.Drafts(
            response.step,
            draft_lens=response.draft_lens[:],
            match_lens=response.match_lens[:],
            corpora=[*response.corpora[:]],
            forms=[*response.forms[:]],
            lost_request_ids=response.lost_request_ids[:],
            tokens=response.tokens[:],
        )

    def close(self) -> None:
        self._requests.put(None)
        self._call.cancel()

    def _read(self, responses: Iterator[pb.StepResponse]) -> None:
        try:
            for response in responses:
                self._responses.put(response)
        except grpc.RpcError:
            pass
        finally:
            self.ended.set()
            self._responses.put(None)
