"""The plugin's failures: the first of each kind is logged with its traceback, and vLLM's /metrics counts them all.

With several API servers, Prometheus's multi-process mode collects every process's counter. With one, each process
leaves its counts in a folder, and the middleware adds them up.
"""

import contextlib
import functools
import json
import logging
import os
import secrets
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import prometheus_client
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from agspec_adapters.failures import Failures

FAILURES_METRIC = "agspec_plugin_failures"
FAILURES_VARIABLE = "_AGSPEC_FAILURES"
"""That folder."""

_HELP = "Faults in AgSpec's plugin. Each costs speed only."
_MULTI_PROCESS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_counter = prometheus_client.Counter(FAILURES_METRIC, _HELP, ["reason"], registry=None)


class PluginFailures(Failures):
    def __init__(self) -> None:
        super().__init__(logging.getLogger("vllm.agspec"))  # vLLM shows only loggers under its own name.
        self._lock = threading.Lock()
        self._name = secrets.token_hex(8)

    def add(self, reason: str, cause: BaseException | str) -> None:
        with self._lock:
            super().add(reason, cause)
            if self.counts[reason] == 1 and isinstance(cause, BaseException):
                # Without the exception's message, which may quote a user's text.
                self._logger.warning("AgSpec: Traceback:\n%s", "".join(traceback.format_tb(cause.__traceback__)))
            with contextlib.suppress(OSError):
                self._publish(reason)

    def _publish(self, reason: str) -> None:
        if _MULTI_PROCESS_VARIABLE in os.environ:
            _counter.labels(reason).inc()
        elif folder := os.environ.get(FAILURES_VARIABLE):
            Path(folder).mkdir(mode=0o700, exist_ok=True)
            unfinished = Path(folder, self._name)
            unfinished.write_text(json.dumps(self.counts), encoding="utf-8")
            unfinished.replace(unfinished.with_suffix(".json"))


class _Totals(Collector):
    def collect(self) -> Iterator[Metric]:
        totals: Counter[str] = Counter()
        for path in Path(folder).glob("*.json") if (folder := os.environ.get(FAILURES_VARIABLE)) else ():
            with contextlib.suppress(OSError, ValueError):
                totals.update(json.loads(path.read_bytes()))
        family = CounterMetricFamily(FAILURES_METRIC, _HELP, labels=["reason"])
        for reason, count in totals.items():
            family.add_metric([reason], count)
        yield family


@functools.cache
def add_to_metrics() -> None:
    prometheus_client.REGISTRY.register(_Totals())
