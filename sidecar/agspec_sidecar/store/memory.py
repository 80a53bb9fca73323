"""Keeps the process within its budget, judged by its resident memory rather than by our own count of bytes."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from agspec_sidecar.store.limits import Limits
from agspec_sidecar.store.text_store import TextStore

_EVICT_TO = 0.95  # Eviction goes on down to this fraction of the budget, so that it comes in batches.
_TIGHT_FROM = 0.9  # From this fraction of the budget on, sessions in use are held to equal portions.
_PERIOD_S = 0.1
_ACTIVE_S = 10.0  # A session counts as in use for this long after its last use, unless that was its only one.
_MIN_PORTION = 256 << 10  # A portion has at least this many bytes.
_DORMANT_FRACTION = 8  # The files that evicted (dormant) sessions keep may take one part in this many of the budget.
_M_ARENA_MAX = -8


def resident_bytes() -> int:
    """Returns memory in use, less mapped files such as the global corpus, which the system can drop and share."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def limit_arenas() -> None:
    """Limits the heaps that glibc gives to threads, since memory freed in one heap cannot be reused in another."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 2)


def _return_free_pages() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Memory:
    """Evicts text when the process is over its budget. Any thread may call it.

    Sessions that were used once lose their text first, then idle ones, and then busy ones get equal portions.
    """

    def __init__(
        self, limits: Limits, stores: Callable[[], Collection[TextStore]], evict: Callable[[TextStore], None]
    ) -> None:
        self.session_bytes = limits.session_bytes
        """One session may hold this much for now. The limit falls when memory is tight."""
        self._limits = limits
        self._stores = stores
        self._evict = evict
        self._lock = threading.Lock()
        self._checked = 0.0

    def make_room(self) -> None:
        if time.monotonic() - self._checked < _PERIOD_S or not self._lock.acquire(blocking=False):
            return
        try:
            self._check()
            self._checked = time.monotonic()
        finally:
            self._lock.release()

    def _check(self) -> None:
        budget = self._limits.memory_bytes
        resident = resident_bytes()
        if resident < _TIGHT_FROM * budget:
            self.session_bytes = min(self._limits.session_bytes, self.session_bytes * 9 // 8)
            return
        all_sizes = {store: store.bytes for store in self._stores()}
        sizes = {store: size for store, size in all_sizes.items() if size}
        recent = time.monotonic() - _ACTIVE_S
        active = {each for each in sizes if each.is_busy or (each.is_lasting and each.last_used > recent)}
        if resident > budget:
            _return_free_pages()
            resident = resident_bytes()
        room = _EVICT_TO * budget - (resident - sum(sizes.values()))
        self.session_bytes = min(self._limits.session_bytes, _fair_portion([sizes[each] for each in active], room))
        if resident <= budget:
            return
        excess = resident - _EVICT_TO * budget
        dormant_bytes = sum(size for store, size in sizes.items() if store.is_dormant)
        for store in sorted(sizes, key=lambda each: (each.is_lasting, each.last_used)):
            if excess <= 0 or store.is_busy or (store.is_dormant and dormant_bytes <= budget // _DORMANT_FRACTION):
                continue
            if store.is_dormant:
                dormant_bytes -= sizes[store]
            self._evict(store)
            dormant_bytes += store.bytes
            excess -= sizes[store] - store.bytes
        _return_free_pages()


def _fair_portion(sizes: list[int], room: float) -> int:
    """Returns the most of `room` that any session may have, if the smaller sessions keep what they have."""
    for count, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * count > room or count == 1:
            return max(_MIN_PORTION, int(room / count))
        room -= size
    return max(_MIN_PORTION, int(room))
