"""Puts the sidecar together, and takes it down in order."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from agspec_core.paper import PaperSettings
from agspec_core.tokenizer import Tokenizer
from agspec_proto.endpoints import MESSAGE_OPTIONS, grpc_target
from agspec_proto.v1.engine_pb2_grpc import add_EngineServiceServicer_to_server
from agspec_proto.v1.sessions_pb2_grpc import add_SessionServiceServicer_to_server
from agspec_sidecar import sockets
from agspec_sidecar.engine_service import EngineService
from agspec_sidecar.lane_server import LaneServer
from agspec_sidecar.session_service import SessionService
from agspec_sidecar.sessions import Sessions
from agspec_sidecar.tokenizer_slot import TokenizerSlot

# Each open stream holds a thread, so this also bounds the sessions with a connected adapter.
_MAX_CALLS = 4096
_EXPIRY_PERIOD_S = 60.0

log = structlog.get_logger()


@dataclass(frozen=True)
class Config:
    socket: Path
    engine_socket: Path
    tcp: str | None = None
    """A loopback HOST:PORT that also serves the adapters' API."""
    tokenizer: Tokenizer | None = None
    paper: PaperSettings = field(default_factory=PaperSettings)


def run(config: Config, stop: threading.Event) -> None:
    """Serve until `stop` is set. AddressError: an address is unusable."""
    with serving(config) as sessions:
        while not stop.wait(_EXPIRY_PERIOD_S):
            sessions.expire_idle()
    log.info("stopped")


@contextlib.contextmanager
def serving(config: Config) -> Iterator[Sessions]:
    socket, engine_socket = config.socket.absolute(), config.engine_socket.absolute()
    lane_path = engine_socket.with_name(f"{engine_socket.name}.lane")
    if socket == engine_socket:
        raise sockets.AddressError("--socket and --engine-socket must differ: only engines may ask for drafts")
    if config.tcp:
        sockets.check_loopback(config.tcp)

    sessions = Sessions()
    tokenizers = TokenizerSlot(config.tokenizer)
    engines = EngineService(sessions, tokenizers, config.paper.policy(), lane_path)
    adapters = SessionService(sessions, tokenizers)
    with contextlib.ExitStack() as stack:
        for path in (socket, engine_socket, lane_path):
            stack.enter_context(sockets.claim(path))
        with sockets.owner_only():
            stack.callback(LaneServer(lane_path, engines.drafters).stop)
            stack.enter_context(
                _grpc_server(
                    "agspec.v1.EngineService",
                    lambda server: add_EngineServiceServicer_to_server(engines, server),
                    [grpc_target(engine_socket)],
                )
            )
            stack.enter_context(
                _grpc_server(
                    "agspec.v1.SessionService",
                    lambda server: add_SessionServiceServicer_to_server(adapters, server),
                    [grpc_target(socket), *filter(None, [config.tcp])],
                )
            )
        log.info("listening", socket=str(socket), engine_socket=str(engine_socket), tcp=config.tcp)
        yield sessions


@contextlib.contextmanager
def _grpc_server(service: str, add: Callable[[grpc.Server], None], addresses: Sequence[str]) -> Iterator[None]:
    with ThreadPoolExecutor(_MAX_CALLS, thread_name_prefix="grpc") as pool:
        options = [*MESSAGE_OPTIONS, ("grpc.so_reuseport", 0)]
        server = grpc.server(pool, options=options, maximum_concurrent_rpcs=_MAX_CALLS)
        add(server)
        checks = health.HealthServicer()
        checks.set(service, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        reflection.enable_server_reflection([service, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        for address in addresses:
            try:
                server.add_insecure_port(address)
            except RuntimeError as error:
                raise sockets.AddressError(f"cannot listen on {address}; is it in use?") from error
        server.start()
        try:
            yield
        finally:
            checks.enter_graceful_shutdown()
            server.stop(grace=0.05).wait()  # Streams never end by themselves, and clients reconnect.
