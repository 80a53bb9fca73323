"""Puts the plugin's counters on vLLM's /metrics.

With several API servers, Prometheus's multi-process mode collects every process's counters. With one, each process
leaves its counts in the folder that FOLDER_VARIABLE names, and the API server adds them up.
"""

import contextlib
import functools
import json
import os
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import prometheus_client
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

FAILURES = "agspec_plugin_failures"
DECODE_SECONDS = "agspec_plugin_decode_seconds"
FOLDER_VARIABLE = "_AGSPEC_FAILURES"


class _Description(NamedTuple):
    help_text: str
    label_name: str


class _ProcessCounts(NamedTuple):
    file_name: str
    counts: dict[str, defaultdict[str, float]]


_METRICS = {
    FAILURES: _Description("Faults in AgSpec's plugin. Each costs speed only.", "reason"),
    DECODE_SECONDS: _Description(
        "Time spent decoding with AgSpec's drafts, and what it would have been without", "drafts"
    ),
}
_MULTI_PROCESS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_counters = {
    name: prometheus_client.Counter(name, text, [label], registry=None) for name, (text, label) in _METRICS.items()
}
_own: dict[int, _ProcessCounts] = {}  # The keys are process ids, since vLLM forks.
_lock = threading.Lock()


def add(metric: str, label: str, amount: float = 1) -> None:
    with _lock, contextlib.suppress(OSError):
        if _MULTI_PROCESS_VARIABLE in os.environ:
            _counters[metric].labels(label).inc(amount)
        elif folder := os.environ.get(FOLDER_VARIABLE):
            name, counts = _own.setdefault(os.getpid(), _ProcessCounts(secrets.token_hex(8), _zeros()))
            counts[metric][label] += amount
            Path(folder).mkdir(mode=0o700, exist_ok=True)
            unfinished = Path(folder, name)
            unfinished.write_text(json.dumps(counts), encoding="utf-8")
            unfinished.replace(unfinished.with_suffix(".json"))


@functools.cache
def register() -> None:
    prometheus_client.REGISTRY.register(_Totals())


class _Totals(Collector):
    def collect(self) -> Iterator[Metric]:
        totals = _zeros()
        folder = os.environ.get(FOLDER_VARIABLE)
        paths: Iterable[Path] = Path(folder).glob("*.json") if folder else ()
        for path in paths:
            with contextlib.suppress(OSError, ValueError):
                for metric, counts in json.loads(path.read_bytes()).items():
                    for label, count in counts.items():
                        totals[metric][label] += count
        for metric, (text, label_name) in _METRICS.items():
            family = CounterMetricFamily(metric, text, labels=[label_name])
            for label, count in totals[metric].items():
                family.add_metric([label], count)
            yield family


def _zeros() -> dict[str, defaultdict[str, float]]:
    return {metric: defaultdict(float) for metric in _METRICS}
