"""Under async scheduling, a step is planned before its drafts exist, so this scheduler only leaves room for them.

The worker fills that room, and vLLM counts what it leaves empty as rejected.
"""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from agspec_adapters.vllm.budget import Budget, switch_off_padding
from agspec_adapters.vllm.failures import PluginFailures
from agspec_adapters.vllm.protocols import Request, SchedulerOutput
from agspec_adapters.vllm.setup import drafter, registration

# The engine fills a grammar mask for each position of a request's room, at every step, whether or not it gets a draft.
_MOST_GRAMMAR_ROOM = 15
_LEAST_GRAMMAR_ROOM = 3
_GRAMMAR_MASKS = 128  # The requests of one step share this many masks.


class FastScheduler(AsyncScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._budget = Budget(self)
        self._failures = PluginFailures()
        self._depth = drafter.depth_of(self.vllm_config.speculative_config)
        # vLLM would give some new requests a dummy draft of the whole width, and not only the model drafter's depth.
        switch_off_padding(self, self._depth)

    def add_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        registration.carry_salt(request)  # The worker needs the cache salt, and vLLM would not send it there.
        return super().add_request(request, *args, **kwargs)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        with self._failures.guarded("room for drafts not divided"):
            self._divide_room()
        step = super().schedule(*args, **kwargs)
        # The budget notes whether a request stayed in the waiting queue although the step had room for it.
        with self._failures.guarded("queue not read"):
            self._budget.step_planned(step.total_num_scheduled_tokens)
        return step

    def update_from_output(self, scheduler_output: SchedulerOutput, output: Any, *args: Any, **kwargs: Any) -> Any:
        if scheduler_output.scheduled_spec_decode_tokens and output.num_drafted_tokens_per_req is None:
            # The step ran without drafts. vLLM's metrics would count all the room as drafted.
            zeros = [0] * len(output.req_ids)
            output.num_drafted_tokens_per_req = zeros
            output.num_verified_tokens_per_req = zeros
        return super().update_from_output(scheduler_output, output, *args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._budget.request_ended()
        return super()._free_request(request, *args, **kwargs)

    def _divide_room(self) -> None:
        """Shares out the tokens that prompts leave, since empty room takes from the step's budget as a draft does.

        A model drafter keeps the room that it would have without AgSpec, up to `_depth` tokens.
        """
        decoding = [request for request in self.running if request.spec_token_ids]
        if not decoding:
            return
        portion = min(self._budget.for_drafts() // len(decoding), self.num_spec_tokens)
        grammars = sum(1 for request in decoding if request.use_structured_output)
        masks_each = max(_GRAMMAR_MASKS // max(grammars, 1), _LEAST_GRAMMAR_ROOM)
        grammar_portion = min(portion, masks_each, _MOST_GRAMMAR_ROOM)
        for request in decoding:
            room = grammar_portion if request.use_structured_output else portion
            drafter_room = min(len(request.spec_token_ids), self._depth)
            request.spec_token_ids = [-1] * max(room, drafter_room)
