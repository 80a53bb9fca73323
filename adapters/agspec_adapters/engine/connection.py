"""Registers an engine with one sidecar process. Steps use the fast lane, a plain Unix socket, or else gRPC."""

import contextlib
from array import array
from collections.abc import Sequence
from pathlib import Path

from agspec_adapters.engine.transports import FastLane, GrpcStream, Transport
from agspec_adapters.failures import Failures
from agspec_proto import lane
from agspec_proto.endpoints import connect
from agspec_proto.tags import Tags
from agspec_proto.v1 import engine_pb2 as pb
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub

_CALL_TIMEOUT_S = 30.0  # This is long enough to load a tokenizer, or to index a prompt of a million tokens.


class EngineRefusedError(Exception):
    """The sidecar runs, but cannot serve this engine."""


class Connection:
    """The constructor and `start_request` block, so they belong off the engine's loop."""

    def __init__(self, socket: Path, registration: pb.RegisterEngineRequest, failures: Failures) -> None:
        with contextlib.ExitStack() as cleanup:
            self._stub = EngineServiceStub(cleanup.enter_context(connect(socket)))
            registered = self._stub.RegisterEngine(registration, timeout=_CALL_TIMEOUT_S)
            self._engine_id = registered.engine_id
            if registered.lane_version != lane.VERSION:
                raise EngineRefusedError(f"the sidecar at {socket} does not fit: {lane.MISMATCH}")
            self._stream = GrpcStream(self._stub, self._engine_id)
            cleanup.callback(self._stream.close)
            self._stream.send(lane.Step(step=0))  # The sidecar now keeps the engine until this stream ends.
            if self._stream.receive(_CALL_TIMEOUT_S) is None:
                raise TimeoutError("the sidecar does not answer steps")
            self._cleanup = cleanup.pop_all()

        self.transport: Transport = self._stream
        if registered.lane_path:
            try:
                self.transport = FastLane(registered.lane_path, self._engine_id)
            except OSError as error:
                failures.add("no fast lane, so steps use gRPC", error)

    @property
    def is_open(self) -> bool:
        return not self._stream.ended.is_set()

    def start_request(self, request_id: int, tags: Tags, prompt: Sequence[int]) -> None:
        request = pb.StartRequestRequest(
            engine_id=self._engine_id, request_id=request_id, prompt=array("I", prompt).tobytes(), **tags._asdict()
        )
        self._stub.StartRequest(request, timeout=_CALL_TIMEOUT_S)

    def drop_transport(self) -> None:
        """Falls back from the fast lane to the gRPC stream. If the stream was in use, the connection ends."""
        self.transport.close()
        self.transport = self._stream

    def close(self) -> None:
        """Leaves the fast lane for the engine's thread to close, since that thread may be reading it."""
        self._cleanup.close()
