"""Puts the sidecar together, and takes it down in order."""

import contextlib
import functools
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
from agspec_core.corpora.global_corpus import CorpusFile
from agspec_core.policies import adaptive
from agspec_core.policies.profile import Profile
from agspec_core.text.tokenizer import Tokenizer
from agspec_proto.endpoints import MESSAGE_OPTIONS, TCP_SERVER_OPTIONS, AddressError, grpc_target
from agspec_proto.files.text import FileError
from agspec_proto.lineage.joining import DEFAULT_RULE, Rule
from agspec_proto.settings import Settings
from agspec_proto.v1.engine_pb2_grpc import add_EngineServiceServicer_to_server
from agspec_proto.v1.sessions_pb2_grpc import add_SessionServiceServicer_to_server
from agspec_sidecar.observability.metrics import serving_metrics
from agspec_sidecar.rpc import sockets
from agspec_sidecar.rpc.access import Tcp
from agspec_sidecar.rpc.engine_service import EngineService
from agspec_sidecar.rpc.lane_server import LaneServer
from agspec_sidecar.rpc.session_service import SessionService
from agspec_sidecar.store.copies import respelling
from agspec_sidecar.store.intake import Intake
from agspec_sidecar.store.limits import Limits, raise_open_file_limit
from agspec_sidecar.store.memory import limit_arenas
from agspec_sidecar.store.sessions import Sessions
from agspec_sidecar.store.share_file import ShareFile
from agspec_sidecar.store.state import State
from agspec_sidecar.store.switch import Switch
from agspec_sidecar.store.tokenizer_slot import TokenizerSlot
from agspec_sidecar.watch.watcher import Watcher

# Each open stream holds a thread, so this also bounds the sessions with a connected adapter.
_MAX_CALLS = 4096
_CHORE_PERIOD_S = 5.0
_QUICK_CHECK_BYTES = 256 << 20

log = structlog.get_logger()


@dataclass(frozen=True)
class Sharing:
    """Lets sessions draft from all finished replies. `file` keeps them and the policy's weights over a restart."""

    max_bytes: int
    file: Path | None = None
    frozen: bool = False
    """If set, the policy does not take its weights from `file`, and the weights there are saved again unchanged."""


@dataclass(frozen=True)
class Config:
    socket: Path
    engine_socket: Path
    tcp: Tcp | None = None
    """The adapters' API is served on this address as well as on `socket`."""
    metrics: str | None = None
    """Prometheus metrics are served on this HOST:PORT."""
    tokenizer: Tokenizer | None = None
    index_kind: _native.IndexKind = adaptive.INDEX
    corpus: CorpusFile | None = None
    profile: Profile | None = None
    policy: _native.Policy = field(default_factory=lambda: adaptive.policy(None))
    """The policy must already hold `corpus`. `adaptive` reads hash chains, and `paper` a suffix automaton or tree."""
    state: Path | None = None
    """This file keeps what the policy `paper` has learned. It lies beside the socket by default."""
    sharing: Sharing | None = None
    watch: Sequence[Path] = ()
    """A file that a session has opened in one of these folders is indexed again when it changes on disk."""
    rule: Rule = DEFAULT_RULE
    """The rule says which ids are hard enough to guess that a request may join a session or a group by them."""
    limits: Limits = field(default_factory=lambda: Limits.of(Settings()))


def run(config: Config, stop: threading.Event) -> None:
    """Serves until `stop` is set. Raises AddressError if an address is unusable."""
    limit_arenas()
    raise_open_file_limit()
    with serving(config) as do_chores:
        while not stop.wait(min(_CHORE_PERIOD_S, config.limits.idle_s)):
            try:
                do_chores()
            except OSError as error:
                log.error("chores_failed", reason=str(error))
    log.info("stopped")


@contextlib.contextmanager
def serving(config: Config) -> Iterator[Callable[[], None]]:
    """Starts the sidecar, and yields a function for its upkeep, which the caller must run now and then."""
    socket = config.socket.absolute()
    engine_socket = config.engine_socket.absolute()
    lane_path = engine_socket.with_name(f"{engine_socket.name}.lane")
    if socket == engine_socket:
        raise AddressError("--socket and --engine-socket must differ: only engines may ask for drafts")

    sessions = Sessions(config.index_kind, limits=config.limits, rule=config.rule)
    tokenizers = TokenizerSlot(config.tokenizer, config.corpus)
    if config.corpus:
        _check_corpus(config.corpus)
    policy = config.policy
    if config.profile:
        config.profile.apply(policy, model="")  # Until an engine names its model, the caps over all models apply.
        tokenizers.tell_fingerprint(functools.partial(_check_profile, config.profile))
    with contextlib.ExitStack() as stack:
        paths = (socket, engine_socket, lane_path)
        claims = stack.enter_context(contextlib.ExitStack())
        for path in paths:
            claims.enter_context(sockets.claim(path))
        switch = Switch(socket.with_name(f"{socket.stem}.drafting.json"), policy)
        watcher = stack.enter_context(_watching(config.watch, sessions))
        intake = Intake(sessions, tokenizers, watcher)  # It indexes what clients send, at the latest before a request.
        copies = stack.enter_context(respelling(tokenizers, sessions.memory))
        engines = EngineService(sessions, tokenizers, intake, copies, policy, config.profile, lane_path, switch)
        adapters = SessionService(sessions, tokenizers, intake)
        state = None
        if isinstance(policy, _native.PaperPolicy):
            state = State(config.state or socket.with_name(f"{socket.stem}.state.json"), policy)
            tokenizers.tell_fingerprint(state.use_tokenizer)
            stack.callback(state.save)
        share_file = None
        if config.sharing and isinstance(policy, _native.AdaptivePolicy):
            share_file = _share(policy, config.sharing)
            engines.shares_replies = True
        if share_file:
            tokenizers.tell_fingerprint(share_file.use_tokenizer)
            stack.callback(share_file.save)
        if config.metrics:
            stack.enter_context(serving_metrics(config.metrics, engines.status, policy))
        if config.tcp:
            stack.enter_context(_grpc_server(adapters, config.tcp))
        listeners = stack.enter_context(contextlib.ExitStack())

        def listen() -> None:
            with sockets.owner_only():
                listeners.callback(LaneServer(lane_path, engines.batches).stop)
                listeners.enter_context(_grpc_server(engines, engine_socket))
                listeners.enter_context(_grpc_server(adapters, socket))
            tcp = config.tcp and config.tcp.address
            log.info("listening", socket=str(socket), engine_socket=str(engine_socket), tcp=tcp)

        listen()

        def do_chores() -> None:
            if removed := [str(path) for path in paths if not path.exists()]:
                log.warning("sockets_removed", paths=removed, meaning="a cleaner of temporary files, as a rule")
                listeners.close()
                claims.close()
                for path in paths:
                    claims.enter_context(sockets.claim(path))
                listen()
            switch.save()
            sessions.expire_idle()
            engines.speedups.note()  # These readings give the speed-up over the last minutes.
            sessions.memory.make_room()
            if state:
                state.save()
            if share_file:
                share_file.save_if_due()
            try:
                if config.corpus and not engines.corpus_error:
                    config.corpus.check_unchanged()
            except FileError as error:
                engines.corpus_error = str(error)
                log.error("corpus_dropped", reason=str(error))

        yield do_chores


def _share(policy: _native.AdaptivePolicy, sharing: Sharing) -> ShareFile | None:
    policy.share(sharing.max_bytes)
    log.warning(
        "sharing_replies",
        meaning="every caller can learn every session's replies, which quote files and prompts; "
        "use --share only on one team's server",
        kept_in=str(sharing.file or "memory"),
    )
    return ShareFile(sharing.file, policy, sharing.max_bytes, frozen=sharing.frozen) if sharing.file else None


def _check_profile(profile: Profile, fingerprint: str) -> None:
    """Another tokenizer's profile gets only a warning, since its limits on draft length still roughly hold."""
    if profile.tokenizer_fingerprint not in ("", fingerprint):
        log.warning("profile_mismatch", reason="it was made with another tokenizer; make it again with the model's")


def _check_corpus(corpus: CorpusFile) -> None:
    """A large corpus is checked in the background, since damage costs only speed and must not hold up a restart."""

    def check_and_log() -> None:
        try:
            corpus.check_contents()
        except FileError as error:
            log.error("corpus_damaged", reason=str(error))

    if corpus.info.file_bytes <= _QUICK_CHECK_BYTES:
        corpus.check_contents()
    else:
        threading.Thread(target=check_and_log, name="corpus-check", daemon=True).start()


@contextlib.contextmanager
def _watching(roots: Sequence[Path], sessions: Sessions) -> Iterator[Watcher | None]:
    for root in roots:
        if not root.is_dir():
            raise FileError(root, "is not a folder, so it cannot be watched")
    try:
        watcher = Watcher(roots, sessions.counts.skipped_files) if roots else None
    except OSError as error:
        raise FileError(roots[0], f"cannot be watched: {error}") from error
    try:
        yield watcher
    finally:
        if watcher:
            watcher.stop()


@contextlib.contextmanager
def _grpc_server(service: EngineService | SessionService, place: Path | Tcp) -> Iterator[None]:
    options = [*MESSAGE_OPTIONS, ("grpc.so_reuseport", 0)]
    if isinstance(place, Tcp):
        address = place.address
        credentials = place.credentials()
        interceptors = place.interceptors()
        options.extend(TCP_SERVER_OPTIONS)
    else:
        address = grpc_target(place)
        credentials = None
        interceptors = []
    with ThreadPoolExecutor(_MAX_CALLS, thread_name_prefix="grpc") as pool:
        server = grpc.server(pool, interceptors=interceptors, options=options, maximum_concurrent_rpcs=_MAX_CALLS)
        if isinstance(service, EngineService):
            add_EngineServiceServicer_to_server(service, server)
            _add_health_and_reflection(server, "agspec.v1.EngineService")
        else:
            add_SessionServiceServicer_to_server(service, server)
            _add_health_and_reflection(server, "agspec.v1.SessionService")
        try:
            if credentials:
                server.add_secure_port(address, credentials)
            else:
                server.add_insecure_port(address)
        except RuntimeError as error:
            raise AddressError(f"cannot listen on {address}; is it in use?") from error
        server.start()
        try:
            yield
        finally:
            server.stop(grace=0.05).wait()  # Streams never end by themselves, and clients reconnect.


def _add_health_and_reflection(server: grpc.Server, service_name: str) -> None:
    health_service = health.HealthServicer()
    health_service.set(service_name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection([service_name, health.SERVICE_NAME], server)
