"""Respells the text that requests are copying, on a thread of its own, so that no step waits for it."""

import contextlib
import threading
import time
from collections.abc import Iterator

import structlog

from agspec_core import _native
from agspec_core.corpora.respelling import Respeller
from agspec_sidecar.store.memory import Memory
from agspec_sidecar.store.text_store import BYTES_PER_TOKEN
from agspec_sidecar.store.tokenizer_slot import TokenizerSlot

_POLL_S = 0.2
# Respelling holds the GIL. Beyond a short burst it gets this share of a core, and further copies are dropped.
_CPU_SHARE = 0.2
_BURST_S = 0.05

log = structlog.get_logger()


class _Worker:
    def __init__(self, tokenizers: TokenizerSlot, memory: Memory) -> None:
        self.copies = _native.CopyQueue()
        self.stopped = threading.Event()
        self._tokenizers = tokenizers
        self._memory = memory
        self._paid_until = 0.0  # By this time, the CPU time used so far will be within the worker's share.

    def run(self) -> None:
        tokenizer = None
        while not (tokenizer or self.stopped.is_set()):
            tokenizer = self._tokenizers.wait(timeout_s=_POLL_S)
        if tokenizer is None:
            return
        respeller = Respeller(tokenizer, self._has_room)
        while not self.stopped.is_set():
            try:
                self._respell_next(respeller)
            except Exception as error:
                log.error("copy_not_respelled", error=type(error).__name__)

    def _respell_next(self, respeller: Respeller) -> None:
        """The copy is local to this method, so that the waiting thread keeps no closed session's index alive."""
        copy = self.copies.take(_POLL_S)
        now = time.monotonic()
        if copy is None or self._paid_until > now + _BURST_S / _CPU_SHARE:
            return
        started = time.thread_time()
        respeller.respell(copy)
        self._paid_until = max(self._paid_until, now) + (time.thread_time() - started) / _CPU_SHARE

    def _has_room(self, index: _native.LiveIndex, tokens: int) -> bool:
        self._memory.make_room()
        return index.memory_bytes() + tokens * BYTES_PER_TOKEN <= self._memory.session_bytes


@contextlib.contextmanager
def respelling(tokenizers: TokenizerSlot, memory: Memory) -> Iterator[_native.CopyQueue]:
    """Yields the queue that the engines' batches put their copies in."""
    worker = _Worker(tokenizers, memory)
    thread = threading.Thread(target=worker.run, name="respelling", daemon=True)
    thread.start()
    try:
        yield worker.copies
    finally:
        worker.stopped.set()
        thread.join()
