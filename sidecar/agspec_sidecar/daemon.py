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

from agspec_core import _native
from agspec_core.global_corpus import CorpusFile
from agspec_core.paper import PaperSettings
from agspec_core.profile import Profile
from agspec_core.tokenizer import Tokenizer
from agspec_proto.endpoints import MESSAGE_OPTIONS, grpc_target
from agspec_proto.v1.engine_pb2_grpc import add_EngineServiceServicer_to_server
from agspec_proto.v1.sessions_pb2_grpc import add_SessionServiceServicer_to_server
from agspec_sidecar import sockets
from agspec_sidecar.engine_service import EngineService
from agspec_sidecar.lane_server import LaneServer
from agspec_sidecar.session_service import SessionService
from agspec_sidecar.sessions import Sessions
from agspec_sidecar.state import State
from agspec_sidecar.tokenizer_slot import TokenizerSlot

# Each open stream holds a thread, so this also bounds the sessions with a connected adapter.
_MAX_CALLS = 4096
_CHORE_PERIOD_S = 10.0

log = structlog.get_logger()


@dataclass(frozen=True)
class Config:
    socket: Path
    engine_socket: Path
    tcp: str | None = None
    """A loopback HOST:PORT that also serves the adapters' API."""
    tokenizer: Tokenizer | None = None
    engine: _native.Engine = _native.Engine.sam
    corpus: CorpusFile | None = None
    profile: Profile | None = None
    policy: _native.Policy = field(default_factory=PaperSettings().policy)
    """It must suit `engine`, and already hold `corpus`."""
    state: Path | None = None
    """By default beside the socket."""


def run(config: Config, stop: threading.Event) -> None:
    """Serve until `stop` is set. AddressError: an address is unusable."""
    with serving(config) as do_chores:
        while not stop.wait(_CHORE_PERIOD_S):
            do_chores()
    log.info("stopped")


@contextlib.contextmanager
def serving(config: Config) -> Iterator[Callable[[], None]]:
    """Yields what must be called now and then."""
    socket, engine_socket = config.socket.absolute(), config.engine_socket.absolute()
    lane_path = engine_socket.with_name(f"{engine_socket.name}.lane")
    if socket == engine_socket:
        raise sockets.AddressError("--socket and --engine-socket must differ: only engines may ask for drafts")
    if config.tcp:
        sockets.check_loopback(config.tcp)

    sessions = Sessions(config.engine)
    tokenizers = TokenizerSlot(config.tokenizer, config.corpus)
    policy = config.policy
    if config.profile:
        config.profile.apply(policy, model="")
    engines = EngineService(sessions, tokenizers, policy, config.profile, lane_path)
    adapters = SessionService(sessions, tokenizers)
    with contextlib.ExitStack() as stack:
        for path in (socket, engine_socket, lane_path):
            stack.enter_context(sockets.claim(path))
        state = State(config.state or socket.with_name(f"{socket.stem}.state.json"), policy)
        stack.callback(state.save)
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

        def do_chores() -> None:
            sessions.expire_idle()
            state.save()

        yield do_chores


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
