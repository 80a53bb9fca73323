"""A gRPC channel in pure Python.

grpcio is not used, since its threads and fork handlers can crash an agent's commands, in old releases and new.
"""

import asyncio
import functools
import os
import queue
import ssl
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from grpclib import client
from grpclib.config import Configuration
from grpclib.const import Cardinality, Status
from grpclib.exceptions import GRPCError, StreamTerminatedError

from agspec_adapters.client.channel import SERVICE, TextLostError, response_type
from agspec_proto import endpoints
from agspec_proto.v1 import sessions_pb2 as pb


class GrpcChannel:
    """A `Channel` to the sidecar's socket or TCP address. A router picks the replica by `routing_id`."""

    idle_s: float | None = None  # No polling is needed, since a sidecar that loses the session's text ends the stream.

    def __init__(self, address: Path | endpoints.Remote, routing_id: str, service: Any = SERVICE) -> None:
        options = _options(address)
        self._service = service
        self._metadata = endpoints.metadata(address, routing_id)
        self._loop = _loop_of(os.getpid())
        self._events: asyncio.Queue[pb.StreamEventsRequest] = asyncio.Queue()
        self._answers: queue.SimpleQueue[pb.StreamEventsResponse | None] = queue.SimpleQueue()
        self._streaming: Future[None] = Future()

        async def create() -> client.Channel:
            return client.Channel(**options)

        self._channel: client.Channel = self._start(create()).result()

    def call(self, method: str, request: Any, timeout_s: float) -> Any:
        async def exchange() -> Any:
            async with self._request(method, Cardinality.UNARY_UNARY, type(request)) as stream:
                await stream.send_message(request, end=True)
                return await stream.recv_message()

        return self._start(asyncio.wait_for(exchange(), timeout_s)).result()

    def listen(self, secret: str, on_end: Callable[[], None]) -> None:
        def end(_: object) -> None:
            self._answers.put(None)
            on_end()

        self._streaming = self._start(self._stream())
        self._streaming.add_done_callback(end)

    def send(self, events: Sequence[pb.StreamEventsRequest]) -> list[str]:
        for event in events:
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)
        refusals: list[str] = []
        while len(refusals) < len(events):
            answer = self._answers.get()
            if answer is None:  # The stream has ended.
                break
            refusals.append(answer.refusal)
        if len(refusals) < len(events) or (not events and self._streaming.done()):
            raise self._streaming.exception() or TextLostError
        return list(filter(None, refusals))

    def interrupt(self) -> None:
        self._streaming.cancel()

    def close(self) -> None:
        self.interrupt()
        self._loop.call_soon_threadsafe(self._channel.close)

    async def _stream(self) -> None:
        async def write() -> None:
            while True:
                await stream.send_message(await self._events.get())

        async with self._request("StreamEvents", Cardinality.STREAM_STREAM, pb.StreamEventsRequest) as stream:
            await stream.send_request()
            writing = asyncio.ensure_future(write())
            try:
                async for answer in stream:
                    self._answers.put(answer)
                await stream.end()
            finally:
                writing.cancel()
                await asyncio.gather(writing, return_exceptions=True)

    def _request(self, method: str, cardinality: Cardinality, request_type: Any) -> client.Stream[Any, Any]:
        path = f"/{self._service.full_name}/{method}"
        answer_type = response_type(method, self._service)
        return self._channel.request(path, cardinality, request_type, answer_type, metadata=self._metadata)

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        async def with_plain_errors() -> Any:
            try:
                return await work
            except GRPCError as error:
                kind = TextLostError if error.status in (Status.NOT_FOUND, Status.CANCELLED) else ConnectionError
                raise kind(error.message or error.status.name) from None
            except StreamTerminatedError:
                raise TextLostError("the stream was ended") from None
            except asyncio.TimeoutError:
                raise TimeoutError("no answer in time") from None

        return asyncio.run_coroutine_threadsafe(with_plain_errors(), self._loop)


@functools.cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """Returns the process's event loop.

    A forked child gets its own loop. It keeps its parent's too, since closing that loop would disturb the parent.
    """
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # The senders report failures.
    threading.Thread(target=loop.run_forever, name="agspec-grpc", daemon=True).start()
    return loop


def _options(address: Path | endpoints.Remote) -> dict[str, Any]:
    if isinstance(address, Path):
        endpoints.check_folder(address)
        address.stat()  # A missing socket fails here, before a system without Unix sockets is asked for one.
        return {"path": str(address)}
    host, port = endpoints.split_address(address.address)
    keepalive = Configuration(
        _keepalive_time=endpoints.KEEPALIVE_S,
        _keepalive_timeout=endpoints.KEEPALIVE_TIMEOUT_S,
        _http2_max_pings_without_data=0,
        _http2_min_sent_ping_interval_without_data=endpoints.KEEPALIVE_S / 2,
    )
    context = None
    if address.tls_ca or (address.token and not endpoints.is_loopback(address.address)):
        context = ssl.create_default_context(cafile=address.tls_ca)
        context.set_alpn_protocols(["h2"])
    return {"host": host, "port": port, "ssl": context, "config": keepalive}
