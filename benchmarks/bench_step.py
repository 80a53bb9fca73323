"""Time one step's round trip to a real sidecar, beside a bare Unix socket and the peer in process."""

import argparse
import contextlib
import json
import logging
import multiprocessing
import socket
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.table import Table

from agspec_adapters.engine.link import Link, Row
from agspec_cli.processes import start_sidecar, stop
from agspec_core.tokenizer import load_tokenizer
from agspec_proto import endpoints, lane
from agspec_proto.v1 import engine_pb2
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub

BATCHES = (1, 16, 256)
PROMPT_TOKENS = 4000
MAX_DRAFT_LEN = 64
BARE_BYTES = 250
WARM_UP_STEPS = 20

Stepper = Callable[[], float]
"""Does one step, and returns the seconds that count."""


@dataclass
class Request:
    """Writes the rest of a stretch of source code, accepting drafts as far as they agree with it."""

    text: Sequence[int]
    tokens: list[int] = field(default_factory=list)
    draft: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.tokens += self.text[:PROMPT_TOKENS]

    def write(self) -> Sequence[int]:
        start = end = len(self.tokens)
        while end - start < len(self.draft) and self.draft[end - start] == self.text[end]:
            end += 1
        self.tokens += self.text[start : end + 1]
        return self.text[start : end + 1]


def source_code(token_count: int) -> list[int]:
    """Real text that every machine has: Python's standard library."""
    tokenizer = load_tokenizer("tekken")
    tokens: list[int] = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        tokens += tokenizer.encode(path.read_text(errors="replace"))
    return tokens * (token_count // len(tokens) + 1)


@contextlib.contextmanager
def sidecar_stepper(
    requests: list[Request], lane_version: int, policy: str, sizes: dict[str, float]
) -> Iterator[Stepper]:
    """Times all that the plugin does for a step: building it, the hop, and checking the answer."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agspec-")))
        stack.callback(
            stop, start_sidecar(folder / "s", "--policy", policy, log=stack.enter_context((folder / "log").open("wb")))
        )
        path = endpoints.engine_socket(folder / "s")
        registration = engine_pb2.RegisterEngineRequest(lane_version=lane_version)
        link = Link(path, registration, vocab_size=1 << 17, timeout_s=10, logger=logging.getLogger())
        stack.callback(link.close)
        keys = [f"{number:032}" for number in range(len(requests))]
        for key, request in zip(keys, requests, strict=True):
            link.add(key, secret=key, role="main", tokens=request.tokens)
        stub = EngineServiceStub(stack.enter_context(endpoints.connect(path)))
        while (status := stub.GetStatus(engine_pb2.GetStatusRequest())).running_requests < len(requests):
            time.sleep(0.05)
        sizes[policy] = round(status.index_bytes / status.indexed_tokens, 1)

        def step() -> float:
            rows = [Row(key, len(request.draft), MAX_DRAFT_LEN) for key, request in zip(keys, requests, strict=True)]
            for request in requests:
                request.write()
            start = time.perf_counter()
            link.send(rows)
            drafts = link.collect()
            seconds = time.perf_counter() - start
            for key, request in zip(keys, requests, strict=True):
                request.draft = drafts.get(key, ())
            return seconds

        yield step
        if link.failures.counts:
            raise RuntimeError(f"the run is not valid: {dict(link.failures.counts)}")


@contextlib.contextmanager
def peer_stepper(requests: list[Request]) -> Iterator[Stepper]:
    """The calls that vLLM's `suffix` method makes for a step, at depth 64."""
    import numpy
    from arctic_inference.suffix_decoding import SuffixDecodingCache

    cache = SuffixDecodingCache(max_tree_depth=64)
    arrays = [numpy.array(request.text, dtype=numpy.int32) for request in requests]
    for number, array in enumerate(arrays):
        cache.start_request(number, array[:PROMPT_TOKENS])

    def step() -> float:
        written = [request.write() for request in requests]
        start = time.perf_counter()
        for number, request in enumerate(requests):
            cache.add_active_response(number, written[number])
            end = len(request.tokens)
            request.draft = cache.speculate(number, arrays[number][end - 64 : end], MAX_DRAFT_LEN).token_ids
        return time.perf_counter() - start

    yield step


def echo(connection: socket.socket) -> None:
    while message := connection.recv(BARE_BYTES):
        connection.sendall(message)


@contextlib.contextmanager
def bare_stepper() -> Iterator[Stepper]:
    ours, theirs = socket.socketpair()
    process = multiprocessing.get_context("spawn").Process(target=echo, args=(theirs,))
    process.start()

    def step() -> float:
        start = time.perf_counter()
        ours.sendall(bytes(BARE_BYTES))
        ours.recv(BARE_BYTES, socket.MSG_WAITALL)
        return time.perf_counter() - start

    with ours, theirs:
        yield step
    process.join()


def measure(text: list[int], batch: int, steps: int, gap_s: float, sizes: dict[str, float]) -> dict[str, list[float]]:
    """The methods take turns, so that noise falls on all alike."""
    length = PROMPT_TOKENS + (WARM_UP_STEPS + steps + 1) * (MAX_DRAFT_LEN + 1)

    def requests() -> list[Request]:
        return [Request(text[number * PROMPT_TOKENS :][:length]) for number in range(batch)]

    with contextlib.ExitStack() as stack:
        steppers = {
            "bare socket": stack.enter_context(bare_stepper()),
            "fast lane": stack.enter_context(sidecar_stepper(requests(), lane.VERSION, "paper", sizes)),
            "gRPC stream": stack.enter_context(sidecar_stepper(requests(), 0, "paper", sizes)),
            "fast lane, adaptive": stack.enter_context(sidecar_stepper(requests(), lane.VERSION, "adaptive", sizes)),
            "peer": stack.enter_context(peer_stepper(requests())),
        }
        times: dict[str, list[float]] = {name: [] for name in steppers}
        for _ in range(WARM_UP_STEPS + steps):
            for name, step in steppers.items():
                time.sleep(gap_s)  # As a forward pass would, this lets threads sleep and caches cool.
                times[name].append(step())
    return {name: seconds[WARM_UP_STEPS:] for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--gap-ms", type=float, default=5.0, help="idle time before each step")
    options = parser.parse_args()
    text = source_code((max(BATCHES) + 1) * PROMPT_TOKENS + (WARM_UP_STEPS + options.steps + 1) * (MAX_DRAFT_LEN + 1))

    table = Table("batch", "path", "p50 µs", "p99 µs", "p50 µs a request")
    p50_us: dict[int, dict[str, float]] = {}
    sizes: dict[str, float] = {}
    for batch in BATCHES:
        for name, seconds in measure(text, batch, options.steps, options.gap_ms / 1000, sizes).items():
            p50, p99 = (1e6 * statistics.quantiles(seconds, n=100)[index] for index in (49, 98))
            p50_us.setdefault(batch, {})[name] = round(p50, 1)
            table.add_row(str(batch), name, f"{p50:.0f}", f"{p99:.0f}", f"{p50 / batch:.1f}")
        table.add_section()
    Console().print(table)
    summary = {
        "fast_lane_vs_grpc": round(p50_us[16]["fast lane"] / p50_us[16]["gRPC stream"], 3),
        "step_vs_peer": round(p50_us[16]["fast lane"] / p50_us[16]["peer"], 3),
        "bytes_per_token": sizes["paper"],
        "adaptive_bytes_per_token": sizes["adaptive"],
        "p50_us": p50_us,
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
