"""In the synchronous mode, the scheduler sends a step as soon as its tokens are known, and collects the drafts just
before the next step.
"""

import sys
from typing import Any

import vllm
from vllm.tokenizers import cached_tokenizer_from_config

from agspec_adapters.engine.link import Row
from agspec_adapters.engine.synchronous import Synchronous
from agspec_adapters.vllm import cpu_build
from agspec_adapters.vllm.budget import Budget
from agspec_adapters.vllm.draft_limits import DraftLimits, Drafts
from agspec_adapters.vllm.protocols import Request, SchedulerOutput
from agspec_adapters.vllm.setup import registration
from agspec_adapters.vllm.sync import handover, stop_strings, v1_limits
from agspec_adapters.vllm.versions import has_v2_runner, overruns_stop_strings


class SyncSteps:
    def __init__(self, scheduler: Any, budget: Budget) -> None:
        found = handover.left_by_worker(scheduler.vllm_config)
        self.link = registration.connect(scheduler.vllm_config, found)
        self.synchronous = Synchronous(self.link, registration.governor(self.link))
        self.verified: Drafts = {}
        """The scheduler keeps a step's drafts here while it processes that step's output."""
        self._scheduler = scheduler
        self._budget = budget
        width = found.width if found.width_reason else scheduler.num_spec_tokens
        self._limits = DraftLimits(width, max(found.graph_sizes, default=sys.maxsize), tuple(found.uniform_lens))
        self._has_v1_runner = not has_v2_runner(vllm.__version__)
        self._is_greedy_only = cpu_build.verifies_only_greedy()
        self._tokenizer = None
        """The tokenizer is loaded only on releases where drafts must be searched for stop strings."""
        if overruns_stop_strings(vllm.__version__):
            self._tokenizer = cached_tokenizer_from_config(scheduler.vllm_config.model_config)
        self._forbidding: set[str] = set()  # While any of these requests exists, no request may have a draft.

    def add(self, request: Request) -> None:
        params = request.sampling_params
        if params is None or request.request_id not in self._scheduler.requests:
            return
        if self._has_v1_runner and v1_limits.needs_plain_batches(params):
            self._forbidding.add(request.request_id)
        if self._is_greedy_only and params.temperature > 0:
            self._forbidding.add(request.request_id)
            cpu_build.avoid_top_k_alone(params)
            self.link.failures.add("no drafts beside a sampled request", "this CPU build verifies them wrongly")
        # Streaming input rewrites a request's tokens, and the link needs tokens that only grow.
        if request.resumable:
            return
        if tags := registration.tags_of(request):
            self.link.add(request.request_id, tags, request.all_token_ids)

    def end(self, key: str) -> None:
        self._forbidding.discard(key)
        self.link.end(key, len(self.verified.get(key, ())))

    def send(self, step: SchedulerOutput, output: Any) -> None:
        requests = len(step.num_scheduled_tokens)
        tokens = sum(map(len, output.sampled_token_ids or ()))
        draft_lens = list(map(len, self.verified.values()))
        is_timed = step.total_num_scheduled_tokens == requests + sum(draft_lens) and tokens >= requests
        draft_share = sum(draft_lens) / max(step.total_num_scheduled_tokens, 1)
        running = len(self._scheduler.running)
        if not self.synchronous.step_ended(
            requests, tokens, is_timed=is_timed, running=running, draft_share=draft_share
        ):
            return
        budget = self._draft_budget()
        longest = 0 if self._forbidding else min(self._limits.width, budget)
        rows = []
        context_tokens = 0
        for request in self._scheduler.running:
            key = request.request_id
            if key in step.num_scheduled_tokens and not request.is_prefill_chunk:
                rows.append(Row(key, len(self.verified.get(key, ())), min(longest, self._room(request))))
                context_tokens += request.num_tokens
        self.synchronous.ask(rows, budget, requests, draft_lens, context_tokens)

    def collect(self) -> Drafts:
        """Returns drafts only for requests that are still decoding, since a cache reset may have preempted some."""
        self.synchronous.governor.step_began()
        requests = self._scheduler.requests
        drafts = {
            key: draft
            for key, draft in self.link.collect().items()
            if requests[key].num_computed_tokens == requests[key].num_tokens - 1
        }
        # A request that forbids drafts may have arrived since the step was sent.
        if not drafts or self._forbidding:
            return {}
        if self._tokenizer:
            drafts = {
                key: stop_strings.cut(
                    draft, requests[key].all_token_ids, requests[key].sampling_params, self._tokenizer
                )
                for key, draft in drafts.items()
            }
        is_uniform = bool(self._limits.uniform_lens)
        padded_requests = self._scheduler.running if is_uniform else ()
        room = {each.request_id: self._room(each) for each in padded_requests if not each.is_prefill_chunk}
        return self._limits.fit(drafts, room, self._draft_budget(), is_uniform=is_uniform, proposals={})

    def _draft_budget(self) -> int:
        left = self._budget.for_drafts()
        requests = len(self._scheduler.running)
        prompt_tokens = max(0, self._scheduler.max_num_scheduled_tokens - left - requests)
        return min(left, self._limits.budget(requests, prompt_tokens=prompt_tokens))

    def _room(self, request: Request) -> int:
        left = min(request.max_tokens - request.num_output_tokens, self._scheduler.max_model_len - request.num_tokens)
        room = max(0, left - 1)  # A step writes one token beyond its draft.
        if self._has_v1_runner and request.sampling_params:
            room = min(room, v1_limits.longest_draft(request))
        return int(room)
