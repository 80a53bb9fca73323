"""Serves many sessions' work so that one session's backlog does not hold up the others."""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_JOB_OVERHEAD = 1024  # Every job counts as this many characters larger, so that empty jobs cannot pile up.
_BACKLOG_SHARE = 0.75  # A backlog may fill this share of the queue. The rest is for sessions with nothing waiting.


class Job(NamedTuple):
    run: Callable[[], None]
    size: int
    """The job keeps this many characters in memory while it waits."""
    work: int
    """The job sends this many characters. Sessions take turns by this amount."""


class _Ready(NamedTuple):
    """A session with a job to run. The session whose next job would end first, on a fair clock, goes first."""

    end: int
    order: int
    session: str


class FairQueue:
    """Weighted fair queueing. A session's jobs run one at a time, in order, and must not raise."""

    def __init__(self, threads: int, max_size: int, name: str) -> None:
        self._max_size = max_size
        self._changed = threading.Condition()  # This lock guards the fields below.
        self._jobs: dict[str, deque[Job]] = {}  # A job stays here while it runs.
        self._ready: list[_Ready] = []
        self._clock = 0
        self._size = 0
        self._order = itertools.count()
        for _ in range(threads):
            threading.Thread(target=self._run, name=name, daemon=True).start()

    def put(self, session: str, job: Job) -> bool:
        """Returns False if the queue has no room for the job."""
        with self._changed:
            share = _BACKLOG_SHARE if session in self._jobs else 1
            room = self._max_size * share - self._size
            if job.size + _JOB_OVERHEAD > room:
                return False
            self._size += job.size + _JOB_OVERHEAD
            self._jobs.setdefault(session, deque()).append(job)
            if len(self._jobs[session]) == 1:
                self._schedule(session)
        return True

    def _schedule(self, session: str) -> None:
        end = self._clock + self._jobs[session][0].work
        heapq.heappush(self._ready, _Ready(end, next(self._order), session))
        self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready)
                end, _, session = heapq.heappop(self._ready)
                self._clock = max(self._clock, end)
            self._jobs[session][0].run()
            with self._changed:
                self._size -= self._jobs[session].popleft().size + _JOB_OVERHEAD
                if self._jobs[session]:
                    self._schedule(session)
                else:
                    del self._jobs[session]
