"""Estimates the speed-up and its interval from the engines' comparisons of steps with and without drafts."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from agspec_core import _native
from agspec_proto.v1.engine_pb2 import Speedup

_RECENT_S = 300
_LEAST_COMPARISONS = 4
# Steps without drafts still run in vLLM's speculative mode, so they are up to this fraction slower than plain ones.
_UNSEEN_LOSS = 0.02


class _Reading(NamedTuple):
    time_s: float
    counts: _native.StepCounts
    cpu_s: float
    """The CPU time counts all of the sidecar's threads."""


class Speedups:
    def __init__(self, policy: _native.Policy, clock: Callable[[], float]) -> None:
        self.competes_for_cores = False
        """This is true if an engine runs on the CPU, where the sidecar's work may slow all of its steps."""
        self._policy = policy
        self._clock = clock
        self._first = self._read()
        self._noted = deque([self._first])

    def note(self) -> None:
        """Takes a reading for `recent`. Call this every few seconds, from one thread."""
        reading = self._read()
        if reading.counts.request_steps == 0 and reading.counts.comparisons == 0:
            self._first = reading  # Loading a tokenizer takes CPU time before any step could be slowed.
        self._noted.append(reading)
        while self._noted[1].time_s <= reading.time_s - _RECENT_S:
            self._noted.popleft()

    def overall(self) -> Speedup:
        return self._since(self._first)

    def recent(self) -> Speedup:
        return self._since(max(self._noted[0], self._first, key=lambda reading: reading.time_s))

    def _read(self) -> _Reading:
        return _Reading(self._clock(), self._policy.step_counts(), time.process_time())

    def _since(self, start: _Reading) -> Speedup:
        now = self._read()
        first = start.counts
        last = now.counts
        comparisons = last.comparisons - first.comparisons
        if comparisons < _LEAST_COMPARISONS:
            return Speedup()
        seconds = last.decode_seconds - first.decode_seconds
        ratio = 1 + (last.saved_seconds - first.saved_seconds) / seconds
        students_t = 1.96 + 3.3 / comparisons  # This approximation is never below the true quantile.
        error_s = students_t * math.sqrt(max(0, last.saved_variance - first.saved_variance))
        # `doubt_seconds` bounds the error from steps that read a prompt, which have no baseline without drafts.
        margin = (error_s + last.doubt_seconds - first.doubt_seconds) / seconds
        # The engine would not have been slowed at all if every second of the sidecar's had fallen on an idle core.
        taken = min((now.cpu_s - start.cpu_s) / seconds, 1) if self.competes_for_cores else 0
        low = (ratio - margin) * (1 - _UNSEEN_LOSS) * (1 - taken)
        return Speedup(ratio=ratio * (1 - taken / 2), low=max(0, low), high=ratio + margin)
