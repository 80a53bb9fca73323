"""Adds the engines' comparisons up to a speed-up, with its interval."""

import math
from collections import deque
from collections.abc import Callable

from agspec_core import _native
from agspec_proto.v1.engine_pb2 import Speedup

_RECENT_S = 300
_LEAST_COMPARISONS = 4


class Speedups:
    def __init__(self, policy: _native.Policy, clock: Callable[[], float]) -> None:
        self._policy, self._clock = policy, clock
        self._first = policy.step_counts()
        self._noted = deque([(clock(), self._first)])

    def note(self) -> None:
        """Call it every few seconds, from one thread."""
        self._noted.append((now := self._clock(), self._policy.step_counts()))
        while self._noted[1][0] <= now - _RECENT_S:
            self._noted.popleft()

    def overall(self) -> Speedup:
        return _between(self._first, self._policy.step_counts())

    def recent(self) -> Speedup:
        return _between(self._noted[0][1], self._policy.step_counts())


def _between(first: _native.StepCounts, last: _native.StepCounts) -> Speedup:
    if (comparisons := last.comparisons - first.comparisons) < _LEAST_COMPARISONS:
        return Speedup()
    seconds = last.decode_seconds - first.decode_seconds
    ratio = 1 + (last.saved_seconds - first.saved_seconds) / seconds
    students_t = 1.96 + 3.3 / comparisons  # Never below the true quantile.
    reach = students_t * math.sqrt(max(0, last.saved_variance - first.saved_variance)) / seconds
    return Speedup(ratio=ratio, low=max(0, ratio - reach), high=ratio + reach)
