"""Logs the first failure of each kind with its traceback, and counts all failures on vLLM's /metrics."""

import logging
import threading
import traceback

from agspec_adapters.failures import Failures
from agspec_adapters.vllm import metrics


class PluginFailures(Failures):
    def __init__(self) -> None:
        super().__init__(logging.getLogger("vllm.agspec"))  # vLLM shows only loggers under its own name.
        self._lock = threading.Lock()

    def add(self, reason: str, cause: BaseException | str) -> None:
        with self._lock:
            super().add(reason, cause)
            if self.counts[reason] == 1 and isinstance(cause, BaseException):
                # The exception's message is left out, since it may quote a user's text.
                self._logger.warning("AgSpec: Traceback:\n%s", "".join(traceback.format_tb(cause.__traceback__)))
        metrics.add(metrics.FAILURES, reason)
