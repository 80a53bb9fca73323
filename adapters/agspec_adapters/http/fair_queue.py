"""Serves many sessions' work so that one's backlog does not hold up the others."""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_JOB_OVERHEAD = 1024  # Counted for every job, so that empty ones cannot pile up without limit.
_BACKLOG_SHARE = 0.75  # Of the queue. The rest is kept for sessions that have nothing waiting.


class Job(NamedTuple):
    run: Callable[[], None]
    size: int
    """The characters that it keeps in memory while it waits."""
    work: int
    """The characters that it sends, by which sessions take turns."""


class FairQueue:
    """Weighted fair queueing. A session's jobs run one at a time, in order, and must not raise."""

    def __init__(self, threads: int, max_size: int, name: str) -> None:
        self._max_size = max_size
        self._changed = threading.Condition()  # Guards the fields below.
        self._jobs: dict[str, deque[Job]] = {}  # A job stays here while it runs.
        self._ready: list[tuple[int, int, str]] = []  # By when each session's next job would end, on a fair clock.
        self._clock = self._size = 0
        self._order = itertools.count()
        for _ in range(threads):
            threading.Thread(target=self._run, name=name, daemon=True).start()

    def put(self, session: str, job: Job) -> bool:
        """Returns False if the queue has no room for the job."""
        with self._changed:
            room = self._max_size * (_BACKLOG_SHARE if session in self._jobs else 1) - self._size
            if job.size + _JOB_OVERHEAD > room:
                return False
            self._size += job.size + _JOB_OVERHEAD
            self._jobs.setdefault(session, deque()).append(job)
            if len(self._jobs[session]) == 1:
                self._schedule(session)
        return True

    def _schedule(self, session: str) -> None:
        heapq.heappush(self._ready, (self._clock + self._jobs[session][0].work, next(self._order), session))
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
