"""vLLM's scheduler in the synchronous mode, with drafts from the sidecar. It serves both model runners."""

import sys
import time
from typing import Any

import vllm
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.outputs import DraftTokenIds

from agspec_adapters.engine.link import Row
from agspec_adapters.vllm import options, registration
from agspec_adapters.vllm.budget import Budget, switch_off_padding
from agspec_adapters.vllm.checks import check_config
from agspec_adapters.vllm.fast_scheduler import FastScheduler
from agspec_adapters.vllm.releases import has_v2_runner
from agspec_adapters.vllm.shapes import Shapes
from agspec_proto import lane

__all__ = ["Scheduler"]


class Scheduler(VllmScheduler):
    """Sends a step as soon as its tokens are known, and collects the drafts just before the next."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """One flag serves both modes, as only vLLM knows whether it can schedule asynchronously."""
        vllm_config = args[0] if args else kwargs["vllm_config"]
        check_config(vllm_config, vllm.__version__)
        if vllm_config.scheduler_config.async_scheduling:
            return FastScheduler(*args, **kwargs)
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_v1 = not has_v2_runner(vllm.__version__)
        found = registration.left_by_worker(self.vllm_config)
        self._link = registration.connect(self.vllm_config, found)
        width = found.width if found.width_reason else self.num_spec_tokens
        self._shapes = Shapes(width, max(found.graph_sizes, default=sys.maxsize))
        self._verified: dict[str, list[int]] = {}  # The drafts of the step being processed.
        self._budget = Budget(self)
        self._busy_since: float | None = None
        switch_off_padding(self)
        # Without Triton, the CPU verifier reads garbage for temperature and top-k whenever a batch
        # has both a draft and a sampled request. That skews the output, or kills the engine.
        self._greedy_only = current_platform.is_cpu() and not HAS_TRITON
        self._forbidding: set[str] = set()  # Requests beside which no other may have a draft.

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        try:
            self._track(request)
        except Exception as error:
            self._link.failures.add("request not tracked", error)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        try:
            drafts = self._collect()
            if drafts and not self._forbidding:
                drafts = self._shapes.cut(drafts, self._draft_budget())  # Requests may have come since it was sent.
                # The base method also cuts each draft where its grammar would.
                super().update_draft_token_ids(DraftTokenIds(list(drafts), list(drafts.values())))
        except Exception as error:
            self._link.failures.add("drafts not applied", error)
        step = super().schedule(*args, **kwargs)
        try:
            self._budget.step_planned(step.total_num_scheduled_tokens)
        except Exception as error:
            self._link.failures.add("queue not read", error)
        return step

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._verified = scheduler_output.scheduled_spec_decode_tokens
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        try:
            self._send(scheduler_output)
        except Exception as error:
            self._link.failures.add("step not sent", error)
        self._verified = {}
        return outputs

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        """The model runner's own drafts are only the fillers of our stubs."""

    def shutdown(self) -> None:
        registration.disconnect(self._link)
        super().shutdown()

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        """Every request ends here, also when it is aborted."""
        self._forbidding.discard(request.request_id)
        self._budget.request_ended()
        self._link.end(request.request_id, len(self._verified.get(request.request_id, ())))
        return super()._free_request(request, *args, **kwargs)

    def _track(self, request: Any) -> None:
        params = request.sampling_params
        if params is None or request.request_id not in self.requests:
            return
        if self._is_v1 and options.needs_plain_batches(params):
            self._forbidding.add(request.request_id)
        if self._greedy_only and params.temperature > 0:
            self._forbidding.add(request.request_id)
            # Its path for top-k alone crashes on a step without drafts. This value selects the other
            # path, and is exactly 1 again in the worker's float32.
            params.top_p = min(params.top_p, 1 - 1e-12)
            self._link.failures.add("no drafts beside a sampled request", "this CPU build verifies them wrongly")
        # Streaming input rewrites a request's tokens.
        if not request.resumable and (tags := registration.tags_of(request)):
            self._link.add(request.request_id, tags, request.all_token_ids)

    def _draft_budget(self) -> int:
        return min(self._budget.for_drafts(), self._shapes.budget(len(self.running)))

    def _send(self, step: Any) -> None:
        if self._link.is_resting:
            self._busy_since = time.perf_counter() if self.running else None
            self._link.send(())
            return
        budget = self._draft_budget()
        longest = 0 if self._forbidding else min(self._shapes.width, budget)
        rows, context_tokens = [], 0
        for request in self.running:
            key = request.request_id
            if key in step.num_scheduled_tokens and not request.is_prefill_chunk:
                # A step writes one token beyond its draft.
                room = min(request.max_tokens - request.num_output_tokens, self.max_model_len - request.num_tokens)
                if self._is_v1 and request.sampling_params and options.needs_plain_steps(request.sampling_params):
                    room = 0
                rows.append(Row(key, len(self._verified.get(key, ())), max(0, min(longest, room - 1))))
                context_tokens += request.num_tokens

        now, drafted = time.perf_counter(), sum(map(len, self._verified.values()))
        only_these = step.total_num_scheduled_tokens == len(rows) + drafted
        seconds = min(now - self._busy_since, 60) if self._busy_since and only_these else 0
        self._busy_since = now if rows else None
        timing = lane.Timing(round(seconds * 1e6), len(rows), len(self._verified), drafted, context_tokens)
        self._link.send(rows, budget, timing)

    def _collect(self) -> dict[str, list[int]]:
        """The drafts of requests that are still decoding: a cache reset may have preempted some."""
        return {
            key: draft
            for key, draft in self._link.collect().items()
            if self.requests[key].num_computed_tokens == self.requests[key].num_tokens - 1
        }
