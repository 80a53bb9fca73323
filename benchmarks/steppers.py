"""Times the drafting of one step: with a real sidecar, with vLLM's suffix drafter (the peer), or as a socket echo."""

import contextlib
import logging
import multiprocessing
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy

from agspec_adapters.engine.connector import StartState
from agspec_adapters.engine.link import Link, Row
from agspec_adapters.failures import Failures
from agspec_cli.processes import start_sidecar, stop
from agspec_proto import endpoints, lane
from agspec_proto.tags import Tags
from agspec_proto.v1 import engine_pb2
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub

MAX_DRAFT_LEN = 64
WARM_UP_STEPS = 20
_BARE_BYTES = 250  # The echo sends a message of this size in place of a step.

Stepper = Callable[[], float]
"""A stepper does one step, and returns the seconds that drafting took."""


@dataclass
class Request:
    """A request writes the rest of `text`, and accepts drafts as far as they agree with that text."""

    text: Sequence[int]
    prompt_len: int
    tokens: list[int] = field(default_factory=list)
    draft: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.tokens += self.text[: self.prompt_len]

    def write(self) -> Sequence[int]:
        start = len(self.tokens)
        end = start
        while end - start < len(self.draft) and self.draft[end - start] == self.text[end]:
            end += 1
        self.tokens += self.text[start : end + 1]
        return self.text[start : end + 1]


def secret_of(number: int) -> str:
    """Returns the string that names this request's session, padded to a length that the sidecar accepts."""
    return f"{number:032}"


class Sidecar:
    """This runs a sidecar process with a session for each request. `step` times all that the plugin does."""

    def __init__(
        self, stack: contextlib.ExitStack, requests: list[Request], *flags: str, lane_version: int = lane.VERSION
    ) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agspec-")))
        self.socket = folder / "s"
        log = stack.enter_context((folder / "log").open("wb"))
        self.process = start_sidecar(self.socket, "--tokenizer", "tekken", *flags, log=log)
        stack.callback(stop, self.process)
        path = endpoints.engine_socket(self.socket)
        registration = engine_pb2.RegisterEngineRequest(lane_version=lane_version)
        self.link = Link(path, registration, vocab_size=1 << 17, timeout_s=10, failures=Failures(logging.getLogger()))
        stack.callback(self.link.close)
        stack.callback(self._check)
        self._stub = EngineServiceStub(stack.enter_context(endpoints.connect(path)))
        self._requests: dict[str, Request] = {}
        self._wait_until_idle()
        self.add(requests)

    def add(self, requests: list[Request]) -> None:
        for request in requests:
            key = secret_of(len(self._requests))
            self._requests[key] = request
            self.link.add(key, Tags(key), request.tokens)
        while self.status().running_requests < len(self._requests):
            time.sleep(0.05)

    def wait_started(self, key: str) -> None:
        while True:
            start = self.link._requests[key].start
            if not start or start.state is not StartState.QUEUED:
                return
            time.sleep(0.0005)

    def status(self) -> engine_pb2.GetStatusResponse:
        return self._stub.GetStatus(engine_pb2.GetStatusRequest())

    def step(self) -> float:
        rows = [
            Row(key, verified_len=len(request.draft), max_draft_len=MAX_DRAFT_LEN)
            for key, request in self._requests.items()
        ]
        for request in self._requests.values():
            request.write()
        start = time.perf_counter()
        self.link.send(rows)
        drafts = self.link.collect()
        seconds = time.perf_counter() - start
        for key, request in self._requests.items():
            request.draft = drafts.get(key, ())
        return seconds

    def _wait_until_idle(self) -> None:
        """Waits until the sidecar's user CPU time stops growing, since it first reads its whole vocabulary."""
        before = None
        while True:
            ticks = Path(f"/proc/{self.process.pid}/stat").read_text().split()[13]
            if ticks == before:
                return
            before = ticks
            time.sleep(0.1)

    def _check(self) -> None:
        if self.link.failures.counts:
            raise RuntimeError(f"the run is not valid: {dict(self.link.failures.counts)}")


def peer_cache() -> Any:
    from arctic_inference.suffix_decoding import SuffixDecodingCache

    return SuffixDecodingCache(max_tree_depth=64)


def peer_stepper(requests: list[Request]) -> Stepper:
    """Returns a stepper that makes the calls of vLLM's `suffix` method, at depth 64."""
    cache = peer_cache()
    arrays = [numpy.array(request.text, dtype=numpy.int32) for request in requests]
    for number, request in enumerate(requests):
        cache.start_request(number, arrays[number][: request.prompt_len])

    def step() -> float:
        written = [request.write() for request in requests]
        start = time.perf_counter()
        for number, request in enumerate(requests):
            cache.add_active_response(number, written[number])
            end = len(request.tokens)
            request.draft = cache.speculate(number, arrays[number][end - 64 : end], MAX_DRAFT_LEN).token_ids
        return time.perf_counter() - start

    return step


def _echo(connection: socket.socket) -> None:
    while message := connection.recv(_BARE_BYTES):
        connection.sendall(message)


@contextlib.contextmanager
def bare_stepper() -> Iterator[Stepper]:
    ours, theirs = socket.socketpair()
    process = multiprocessing.get_context("spawn").Process(target=_echo, args=(theirs,))
    process.start()

    def step() -> float:
        start = time.perf_counter()
        ours.sendall(bytes(_BARE_BYTES))
        ours.recv(_BARE_BYTES, socket.MSG_WAITALL)
        return time.perf_counter() - start

    with ours, theirs:
        yield step
    process.join()


def take_turns(steppers: Mapping[str, Stepper], steps: int, gap_s: float) -> dict[str, list[float]]:
    """Returns each stepper's times. The steppers take turns, so that noise falls on all alike.

    The gap before each step lets threads sleep and caches cool, as a forward pass would.
    """
    times: dict[str, list[float]] = {name: [] for name in steppers}
    for _ in range(WARM_UP_STEPS + steps):
        for name, step in steppers.items():
            time.sleep(gap_s)
            times[name].append(step())
    return {name: seconds[WARM_UP_STEPS:] for name, seconds in times.items()}
