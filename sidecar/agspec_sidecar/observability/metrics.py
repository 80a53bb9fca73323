"""Prometheus metrics, read from the sidecar's own counts at each scrape."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from agspec_core import _native
from agspec_core.corpora.live import Corpus
from agspec_core.text.forms import Form
from agspec_proto.endpoints import AddressError, split_address
from agspec_proto.v1.engine_pb2 import GetStatusResponse

# Each metric's name maps to its field of GetStatusResponse, and its help text.
_GAUGES = {
    "tokens_per_step": ("tokens_per_step", "Tokens that a request gained in a step, on average since the start"),
    # The saved time can fall, so it is a gauge and not a counter.
    "estimated_saved_seconds": (
        "estimated_saved_seconds",
        "Decoding time that drafts saved, against steps without them",
    ),
    "shared_tokens": ("shared_tokens", "Tokens of shared replies"),
    "shared_bytes": ("shared_bytes", "Memory of the shared replies"),
    "engines": ("engines", "Connected engines"),
    "drafting": ("drafting", "1 unless drafting is switched off"),
    "sessions": ("sessions", "Live sessions"),
    "running_requests": ("running_requests", "Requests that are decoding"),
    "indexed_tokens": ("indexed_tokens", "Tokens in the live sessions"),
    "index_bytes": ("index_bytes", "Memory of the live sessions"),
    "resident_bytes": ("resident_bytes", "Memory of the process, without mapped files"),
    "memory_limit_bytes": ("memory_limit_bytes", "The budget for it"),
    "token_price": ("token_price", "What a drafted token costs, as a fraction of one request's step"),
}
_COUNTERS = {
    "decode_seconds": ("decode_seconds", "Time that the engines spent in decoding steps"),
    "requests": ("requests", "Model requests"),
    "untagged_requests": ("untagged_requests", "Model requests that named no session"),
    "step_timeouts": ("late_steps", "Steps whose drafts came too late"),
    "drafter_accepted_tokens": ("drafter_accepted_tokens", "Accepted tokens that the model drafter proposed"),
    "refused_events": ("refused_events", "Files and tool outputs for which their session had no room"),
}
_COUNTERS_BY_REASON = {
    "evictions": "Sessions that lost their text",
    "skipped_files": "Files that were not indexed",
    "ignored_groups": "Model requests whose group was ignored",
}
_TALLIES = {  # These counts are labelled by agent role, by corpus, and by how the source was rewritten (form).
    "request_steps": ("steps", "Steps of single requests, after their first"),
    "drafted_tokens": ("drafted", "Drafted tokens that the model verified"),
    "accepted_tokens": ("accepted", "Drafted tokens that the model accepted, without a model drafter's"),
}


class _Metrics(Collector):
    def __init__(self, status: Callable[[], GetStatusResponse], policy: _native.Policy) -> None:
        self._status = status
        self._policy = policy

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        roles = self._policy.roles()
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, summary) in table.items():
                yield kind(f"agspec_{name}", summary, float(getattr(status, field)))
        for name, summary in _COUNTERS_BY_REASON.items():
            family = CounterMetricFamily(f"agspec_{name}", summary, labels=["reason"])
            for reason, count in getattr(status, name).items():
                family.add_metric([reason], count)
            yield family
        for name, (field, summary) in _TALLIES.items():
            family = CounterMetricFamily(f"agspec_{name}", summary, labels=["role", "corpus", "form"])
            for role, counts in roles.items():
                tallies = counts.tallies
                for corpus, form in itertools.product(Corpus, Form):
                    tally = tallies[corpus][form]
                    if tally.steps:
                        family.add_metric([role, corpus.name.lower(), form.name.lower()], getattr(tally, field))
            yield family
        steps = self._policy.step_counts()
        bounds = [f"{_native.FIRST_STEP_BOUND_S * 2**power:g}" for power in range(len(steps.by_time) - 1)]
        buckets = list(zip([*bounds, "+Inf"], itertools.accumulate(steps.by_time), strict=True))
        yield HistogramMetricFamily("agspec_step_seconds", "Time to draft for a batch", buckets, steps.seconds)


@contextlib.contextmanager
def serving_metrics(address: str, status: Callable[[], GetStatusResponse], policy: _native.Policy) -> Iterator[None]:
    host, port = split_address(address)
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Metrics(status, policy))
    try:
        server, _ = prometheus_client.start_http_server(port, host, registry)
    except OSError as error:
        raise AddressError(f"cannot serve metrics on {address}: {error.strerror}") from error
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
