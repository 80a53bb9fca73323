"""Simulated engines with costs that the cost model does not expect: the default, against the best fixed policy.

The plugin's logic and the sidecar are real. The clock is made up, so the figures are modelled.
"""

import argparse
import contextlib
import functools
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from unittest import mock

from rich.console import Console
from rich.table import Table

import workloads
from agspec_adapters.engine.governor import Governor
from agspec_adapters.engine.link import Row
from agspec_adapters.engine.pipeline import Pipeline
from agspec_adapters.engine.synchronous import Synchronous
from agspec_core.offline.replay.score import verify
from agspec_proto.tags import Tags
from bench_step import stdlib_sources
from steppers import Sidecar

WIDTH = 31  # No draft has more tokens than this.
REPLY_LEN = 400
NOISE = 0.02  # A step's time has this relative standard deviation.
PREPARE_S = 0.001  # The device's work hides this time, unless the engine waits for the last step.
# Each value is a `--cost` to compare with: a drafted token's price, as a fraction of a step.
FIXED_COSTS = ("0.01", "0.03", "0.06", "0.1", "0.15", "0.2", "0.3", "0.5")
# Each key says how much there is to copy, and its value is the fraction of a reply that differs from the prompt.
CHANGED = {"much": 0.05, "little": 0.5}
TOKENS = {1: 40_000, 16: 160_000}  # A run writes this many tokens, by the number of requests at once.


@dataclass(frozen=True)
class Machine:
    device_s: Callable[[Sequence[int]], float]
    """This function gives a step's time on the device, from each request's draft length."""
    answer_s: float = 0.0002
    """The sidecar takes this long to answer a step."""


def tokens_in(lens: Sequence[int]) -> int:
    return len(lens) + sum(lens)


MACHINES = {
    # Each token loads 8 of 128 experts.
    "experts": Machine(lambda lens: 0.003 + 0.018 * (1 - (15 / 16) ** tokens_in(lens)) + 2e-5 * tokens_in(lens)),
    # The sidecar is not told of these sizes, which are powers of four.
    "graph sizes": Machine(lambda lens: 0.006 + 2e-4 * 4 ** (((tokens_in(lens) - 1).bit_length() + 1) // 2)),
    # Every other request has a long context that the sidecar does not see. A draft rereads it for each four tokens.
    "long contexts": Machine(lambda lens: 0.008 + sum(0.003 * (1 + (each + 3) // 4) for each in lens[::2])),
    "slow sidecar": Machine(lambda lens: 0.008 + 5e-5 * tokens_in(lens), answer_s=0.005),
}


@functools.cache
def text() -> list[int]:
    return [
        token for each in itertools.islice(stdlib_sources("*.py"), 40) for token in workloads.tokenizer().encode(each)
    ]


class Engine:
    """The engine keeps a full batch, in which each reply copies its prompt, with changes. Prompts take no time."""

    def __init__(self, sidecar: Sidecar, machine: Machine, requests: int, changed: float) -> None:
        self.now = 1.0
        self.steps: list[list[int]] = []
        """Each step is recorded as its requests' draft lengths."""
        self.written = 0
        self._sidecar = sidecar
        self._link = sidecar.link
        self._machine = machine
        self._changed = changed
        self._keys = [str(slot) for slot in range(requests)]
        self._tokens: dict[str, list[int]] = {}
        self._left: dict[str, list[int]] = {}
        self._texts = random.Random(1)
        self._noise = random.Random(2)

    @contextlib.contextmanager
    def clock(self) -> Iterator[None]:
        def collect(real: Callable[[], dict[str, list[int]]] = self._link._collect) -> dict[str, list[int]]:
            if self._link._awaited:
                self.now += self._machine.answer_s
            return real()

        with mock.patch("time.perf_counter", lambda: self.now), mock.patch.object(self._link, "_collect", collect):
            yield

    def synchronous(self, *, is_governed: bool = True) -> None:
        """Runs without async scheduling. The governor, if on, pauses drafting when its timings show no gain."""
        link = self._link
        batch = len(self._keys)
        turns = Synchronous(link, Governor(link.gains.append, is_on=is_governed))
        while self.written < TOKENS[batch]:
            drafts = link.collect()
            self._admit(lambda key: link.add(key, Tags(), self._tokens[key]))
            seconds, written = self._step(drafts)
            self.now += PREPARE_S + seconds
            for key in written:
                if not self._left[key]:
                    link.end(key, len(drafts.get(key, ())))
            if turns.step_ended(batch, sum(map(len, written.values())), is_timed=True, running=batch):
                rows = [Row(key, len(drafts.get(key, ())), WIDTH) for key in written if self._left[key]]
                turns.ask(rows, 0, batch, list(map(len, drafts.values())), batch * REPLY_LEN)

    def pipelined(self) -> None:
        """Runs in the fast mode, which is vLLM's async scheduling."""
        free_at = self.now
        pipeline = Pipeline(self._link)

        def output(end: float, written: dict[str, list[int]]) -> list[tuple[str, list[int]]]:
            self.now = max(self.now, end)
            return list(written.items())

        while self.written < TOKENS[len(self._keys)]:
            self._admit(lambda key: pipeline.add(key, Tags(), self._tokens[key], (), 2 * REPLY_LEN))
            seconds, written = self._step(pipeline.drafts(dict.fromkeys(self._keys, WIDTH)) or {})
            self.now += PREPARE_S
            free_at = max(self.now, free_at) + seconds
            pipeline.launched(functools.partial(output, free_at, written), is_timed=True)
        self.now = free_at

    def _admit(self, add: Callable[[str], None]) -> None:
        for slot, old in enumerate(self._keys):
            if not self._left.get(old):
                key = f"request {len(self._left)}"
                self._keys[slot] = key
                start = self._texts.randrange(len(text()) - REPLY_LEN)
                prompt = text()[start : start + REPLY_LEN]
                self._tokens[key] = prompt
                self._left[key] = [self._change(token) for token in prompt]
                add(key)
                self._sidecar.wait_started(key)
        # A real step would have given the link the time to get ready.
        while not (self._link.can_ask or self._link.is_resting):
            time.sleep(0.0001)

    def _change(self, token: int) -> int:
        return self._texts.randrange(1000, 99_999) if self._texts.random() < self._changed else token

    def _step(self, drafts: Mapping[str, list[int]]) -> tuple[float, dict[str, list[int]]]:
        written = {}
        for key in self._keys:
            left = self._left[key]
            count = verify(drafts.get(key, ()), left, 0).accepted + 1
            written[key] = left[:count]
            del left[:count]
            self._tokens[key] += written[key]
            self.written += count
        self.steps.append([len(drafts.get(key, ())) for key in self._keys])
        return self._machine.device_s(self.steps[-1]) * self._noise.gauss(1, NOISE), written


@functools.cache
def fixed_run(cost: str, requests: int, changed: float) -> Engine:
    """Returns a finished run with a fixed cost and no governor, whose drafts are the same on every machine."""
    with contextlib.ExitStack() as stack:
        engine = Engine(Sidecar(stack, [], "--cost", cost), MACHINES["experts"], requests, changed)
        engine.synchronous(is_governed=False)
    return engine


def speedups(machine: Machine, is_fast: bool, requests: int, changed: float) -> dict[str, float]:
    token_s = (machine.device_s([0] * requests) + (0 if is_fast else PREPARE_S)) / requests
    best = 1.0
    for run in (fixed_run(cost, requests, changed) for cost in FIXED_COSTS):
        seconds = sum(PREPARE_S + machine.answer_s + machine.device_s(lens) for lens in run.steps)
        best = max(best, run.written * token_s / seconds)
    with contextlib.ExitStack() as stack:
        sidecar = Sidecar(stack, [])
        engine = Engine(sidecar, machine, requests, changed)
        with engine.clock():
            if is_fast:
                engine.pipelined()
            else:
                engine.synchronous()
        live = sidecar.status().speedup.ratio
    return {"default": engine.written * token_s / (engine.now - 1), "status": live, "best fixed": best}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", nargs="+", choices=MACHINES, default=list(MACHINES))
    cases = itertools.product(parser.parse_args().machines, ("fast", "synchronous"), TOKENS, CHANGED)
    table = Table("cost", "mode", "requests", "to copy", "default", "status", "best fixed", "of its gain")
    found = []
    for name, mode, requests, to_copy in cases:
        each = speedups(MACHINES[name], mode == "fast", requests, CHANGED[to_copy])
        found.append(each)
        share = f"{(each['default'] - 1) / (each['best fixed'] - 1):.0%}" if each["best fixed"] > 1 else ""
        table.add_row(name, mode, str(requests), to_copy, *(f"{value:.3f}" for value in each.values()), share)
    Console(width=120).print(table)
    gains = [sum(each[policy] - 1 for each in found) for policy in ("default", "best fixed")]
    summary = {
        "worst": min(each["default"] for each in found),
        "of_best_gain": gains[0] / gains[1],
        "worst_of_best_speed": min(each["default"] / each["best fixed"] for each in found),
        "status_error": max(abs(each["status"] - each["default"]) for each in found),
    }
    print(json.dumps({name: round(value, 3) for name, value in summary.items()}))


if __name__ == "__main__":
    main()
