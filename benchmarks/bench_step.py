"""What drafting costs in time and memory: a real sidecar, beside the peer in process."""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import statistics
import sysconfig
import tempfile
import time
from array import array
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy
from rich.console import Console
from rich.table import Table

import steppers
import workloads
from agspec_adapters.engine.connector import StartState
from agspec_core.corpora.global_corpus import write_corpus
from agspec_proto import endpoints
from agspec_proto.tags import Tags
from agspec_proto.v1 import sessions_pb2
from agspec_proto.v1.sessions_pb2_grpc import SessionServiceStub
from steppers import Request, Sidecar, take_turns

BATCHES = (1, 16, 256)
PROMPT_TOKENS = 4000
FILE_CHARS = 5_000_000
RESENT_TOKENS = 128_000
SMALL_SESSION_TOKENS = 10_000
SMALL_CORPUS_TOKENS = 300_000
MEMORY_SESSIONS = 32
MEMORY_SESSION_TOKENS = 30_000
SPAWN = multiprocessing.get_context("spawn")


def stdlib_sources(pattern: str) -> Iterable[str]:
    """Returns the texts of the matching files in Python's standard library, which every machine has."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob(pattern))
    return (path.read_text(errors="replace") for path in paths if "site-packages" not in path.parts)


def percentile_us(seconds: Sequence[float], rank: int) -> float:
    return round(1e6 * statistics.quantiles(seconds, n=100)[rank - 1], 1)


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def send_file(socket: Path, secret: str) -> None:
    """Has the sidecar index a large file in the session that `secret` names."""
    text = "".join(stdlib_sources("*/*.py"))[:FILE_CHARS].ljust(FILE_CHARS)
    with endpoints.connect(socket) as channel:
        stub = SessionServiceStub(channel)
        stub.OpenSession(sessions_pb2.OpenSessionRequest(secret=secret))
        event = sessions_pb2.StreamEventsRequest(secret=secret, file_opened=sessions_pb2.FileOpened(text=text))
        if refusal := next(stub.StreamEvents(iter([event]))).refusal:
            raise RuntimeError(refusal)


def peer_bytes(prompts: list[Sequence[int]]) -> int:
    """Returns the memory that the prompts take in the peer, which is the cache behind vLLM's `suffix` method."""
    cache = steppers.peer_cache()
    arrays = [numpy.array(prompt, dtype=numpy.int32) for prompt in prompts]
    before = resident_bytes(os.getpid())
    for number, prompt in enumerate(arrays):
        cache.start_request(number, prompt)
    return resident_bytes(os.getpid()) - before


class Bench:
    def __init__(self, steps: int, gap_s: float) -> None:
        self.steps = steps
        self.gap_s = gap_s
        self.text = 3 * [token for text in stdlib_sources("*.py") for token in workloads.tokenizer().encode(text)]

    def requests(self, count: int, prompt_len: int = PROMPT_TOKENS, stride: int = PROMPT_TOKENS) -> list[Request]:
        """Returns requests whose replies do not depend on `prompt_len`, since a longer prompt reaches further back."""
        starts = [len(self.text) // 3 + number * stride for number in range(count)]
        return [Request(self.text[start - prompt_len : start + 40 * self.steps], prompt_len) for start in starts]

    def step_times(self, batch: int) -> dict[str, list[float]]:
        """Returns each path's seconds a step. The fast lane is a Unix socket, and `paper` the published policy."""
        with contextlib.ExitStack() as stack:
            paths = {
                "bare socket": stack.enter_context(steppers.bare_stepper()),
                "fast lane": Sidecar(stack, self.requests(batch)).step,
                "fast lane, shared": self.with_shared_replies(stack, batch).step,
                "gRPC stream": Sidecar(stack, self.requests(batch), lane_version=0).step,
                "fast lane, paper": Sidecar(stack, self.requests(batch), "--policy", "paper").step,
                "gRPC stream, paper": Sidecar(stack, self.requests(batch), "--policy", "paper", lane_version=0).step,
                "peer": steppers.peer_stepper(self.requests(batch)),
            }
            return take_turns(paths, self.steps, self.gap_s)

    def with_shared_replies(self, stack: contextlib.ExitStack, batch: int) -> Sidecar:
        """Returns a sidecar whose sessions all draft from a million tokens of earlier, unrelated replies."""
        sidecar = Sidecar(stack, self.requests(batch), "--share")
        for number in range(1000):
            tokens = [1]
            sidecar.link.add("reply", Tags(), tokens)
            sidecar.wait_started("reply")
            tokens += self.other_text[1000 * number : 1000 * (number + 1)]
            sidecar.link.end("reply", 0)
            while not sidecar.link.can_ask:
                time.sleep(0.0005)
            sidecar.link.send(())
        return sidecar

    @functools.cached_property
    def other_text(self) -> list[int]:
        return [token for text in stdlib_sources("*/**/*.py") for token in workloads.tokenizer().encode(text)]

    def p99_while_indexing(self) -> dict[str, float]:
        """Returns the p99 step time in alternating idle and indexing periods.

        The files go to sessions in the batch, whose locks the steps need.
        """
        idle: list[float] = []
        busy: list[float] = []
        with contextlib.ExitStack() as stack:
            sidecar = Sidecar(stack, self.requests(16))
            adapter = stack.enter_context(ProcessPoolExecutor(1, SPAWN))
            adapter.submit(resident_bytes, os.getpid()).result()
            for number in range(3):
                idle += take_turns({"": sidecar.step}, self.steps, self.gap_s)[""]
                sending = adapter.submit(send_file, sidecar.socket, steppers.secret_of(number))
                while not sending.done():
                    time.sleep(self.gap_s)
                    busy.append(sidecar.step())
                sending.result()
        return {"idle": percentile_us(idle, 99), "indexing": percentile_us(busy, 99)}

    def resend_stall_ms(self) -> dict[str, float]:
        """Returns the time that a long prompt costs the engine's thread, in the call and in waits for the GIL."""
        ours = []
        theirs = []
        cache = steppers.peer_cache()
        with contextlib.ExitStack() as stack:
            link = Sidecar(stack, self.requests(1, RESENT_TOKENS)).link
            for call in range(1, 10):
                prompt = self.requests(2, RESENT_TOKENS, stride=100 * call)[1].tokens
                start = time.perf_counter()
                link.add(str(call), Tags(steppers.secret_of(0)), prompt)
                last = time.perf_counter()
                lost = last - start
                sending = link._requests[str(call)].start
                while sending and sending.state is StartState.QUEUED:
                    now = time.perf_counter()
                    if now - last > 20e-6:
                        lost += now - last
                    last = now
                ours.append(lost + time.perf_counter() - last)

                tokens = numpy.array(prompt, dtype=numpy.int32)
                start = time.perf_counter()
                cache.start_request(call, tokens)
                theirs.append(time.perf_counter() - start)
                cache.stop_request(call)
        return {"agspec": round(1e3 * statistics.median(ours), 2), "peer": round(1e3 * statistics.median(theirs), 2)}

    def bytes_per_token(self) -> dict[str, float]:
        """Returns resident memory's growth per token. A second call in each session builds its table of resent text."""
        requests = self.requests(MEMORY_SESSIONS, MEMORY_SESSION_TOKENS, MEMORY_SESSION_TOKENS)
        with contextlib.ExitStack() as stack:
            sidecar = Sidecar(stack, [])
            before = resident_bytes(sidecar.process.pid)
            sidecar.add(requests)
            take_turns({"": sidecar.step}, 0, 0)
            for number, request in enumerate(requests):
                sidecar.link.add(f"again {number}", Tags(steppers.secret_of(number)), request.tokens)
            status = sidecar.status()
            while status.running_requests < 2 * len(requests):
                time.sleep(0.05)
                status = sidecar.status()
            grown = resident_bytes(sidecar.process.pid) - before
        with ProcessPoolExecutor(1, SPAWN) as pool:
            peer = pool.submit(peer_bytes, [request.tokens for request in requests]).result()
        tokens = sum(len(request.tokens) for request in requests)
        sizes = {"agspec": grown, "agspec, by its own count": status.index_bytes, "peer": peer}
        return {name: round(size / tokens, 1) for name, size in sizes.items()}

    def p50_by_size(self) -> dict[str, float]:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agspec-")))
            for scale in (1, 10):
                text = array("I", self.other_text[: scale * SMALL_CORPUS_TOKENS])
                if len(text) < scale * SMALL_CORPUS_TOKENS:
                    raise RuntimeError("this Python's standard library is too small for the larger corpus")
                write_corpus(folder / str(scale), [text], workloads.tokenizer(), "tekken")
            cases = {"small": (1, 1), "10x session": (10, 1), "10x corpus": (1, 10), "10x both": (10, 10)}
            paths = {
                name: Sidecar(
                    stack, self.requests(16, session * SMALL_SESSION_TOKENS), "--corpus", str(folder / str(corpus))
                ).step
                for name, (session, corpus) in cases.items()
            }
            return {name: percentile_us(each, 50) for name, each in take_turns(paths, self.steps, self.gap_s).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--gap-ms", type=float, default=5.0, help="idle time before each step")
    options = parser.parse_args()
    bench = Bench(options.steps, options.gap_ms / 1000)

    table = Table("batch", "path", "p50 µs", "p99 µs", "p50 µs a request")
    p50_us: dict[int, dict[str, float]] = {}
    for batch in BATCHES:
        for name, seconds in bench.step_times(batch).items():
            p50 = percentile_us(seconds, 50)
            p50_us.setdefault(batch, {})[name] = p50
            table.add_row(str(batch), name, f"{p50:.0f}", f"{percentile_us(seconds, 99):.0f}", f"{p50 / batch:.1f}")
        table.add_section()
    Console().print(table)

    p99 = bench.p99_while_indexing()
    stall = bench.resend_stall_ms()
    memory = bench.bytes_per_token()
    sized = bench.p50_by_size()
    costs = {"p99_us": p99, "resend_stall_ms": stall, "resident_bytes_per_token": memory, "p50_us_by_size": sized}
    table = Table("cost", "case", "value")
    for cost, values in costs.items():
        for case, value in values.items():
            table.add_row(cost, case, f"{value:g}")
        table.add_section()
    Console().print(table)
    ratios = {
        "fast_lane_vs_grpc": p50_us[16]["fast lane"] / p50_us[16]["gRPC stream"],
        "fast_lane_vs_grpc_paper": p50_us[16]["fast lane, paper"] / p50_us[16]["gRPC stream, paper"],
        "step_vs_peer": p50_us[16]["fast lane"] / p50_us[16]["peer"],
        "step_vs_peer_256": p50_us[256]["fast lane"] / p50_us[256]["peer"],
        **{f"shared_step_vs_peer_{batch}": row["fast lane, shared"] / row["peer"] for batch, row in p50_us.items()},
        "bytes_per_token": memory["agspec"],
        "p99_indexing_vs_idle": p99["indexing"] / p99["idle"],
        "resend_stall_vs_peer": stall["agspec"] / stall["peer"],
        "step_10x_session": sized["10x session"] / sized["small"],
        "step_10x_corpus": sized["10x corpus"] / sized["small"],
        "step_10x_both": sized["10x both"] / sized["small"],
    }
    print(json.dumps({name: round(value, 3) for name, value in ratios.items()} | {"p50_us": p50_us} | costs))


if __name__ == "__main__":
    main()
