"""Keeps drafts from crowding other work out of `max_num_batched_tokens`.

vLLM spends that budget in running order, drafts included, and waiting requests come last.
"""

import itertools
from typing import Any

from agspec_adapters.vllm.versions import uncached_tokens, waiting_requests


class Budget:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        # The first waiting request is stuck if the last step had tokens to spare, so it lacks cache or a slot.
        self._stuck: Any = None

    def step_planned(self, tokens: int) -> None:
        had_room = tokens < self._scheduler.max_num_scheduled_tokens
        self._stuck = next(waiting_requests(self._scheduler), None) if had_room else None

    def request_ended(self) -> None:
        self._stuck = None  # The ended request has freed cache, so the stuck request may fit now.

    def for_drafts(self) -> int:
        """Returns the tokens that the next step has left, after every token that it could otherwise compute."""
        scheduler = self._scheduler
        left: int = scheduler.max_num_scheduled_tokens
        chunk = scheduler.scheduler_config.long_prefill_token_threshold or left
        for request in scheduler.running:
            left -= min(request.num_tokens + request.num_output_placeholders - request.num_computed_tokens, chunk)
        if next(waiting_requests(scheduler), None) is not self._stuck:
            free_slots = max(0, scheduler.max_num_running_reqs - len(scheduler.running))
            for request in itertools.islice(waiting_requests(scheduler), free_slots):
                if left <= 0:
                    break
                left -= min(uncached_tokens(scheduler, request), chunk)
        return max(0, left)


def switch_off_padding(scheduler: Any, depth: int = 0) -> None:
    """Stops vLLM padding new requests with a dummy draft. `depth` is a model drafter's draft length, or 0 if none."""
    if scheduler.dynamic_sd_lookup is None:
        batch_sizes = scheduler.scheduler_config.max_num_seqs + 1
        scheduler.dynamic_sd_lookup = [depth or scheduler.num_spec_tokens] * batch_sizes
