"""`--scheduler-cls` names this module's class, which serves both model runners."""

from typing import Any

import vllm
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.outputs import DraftTokenIds

from agspec_adapters.vllm.budget import Budget, switch_off_padding
from agspec_adapters.vllm.fast.scheduler import FastScheduler
from agspec_adapters.vllm.protocols import Request, SchedulerOutput
from agspec_adapters.vllm.setup import registration
from agspec_adapters.vllm.setup.checks import check_config
from agspec_adapters.vllm.sync.steps import SyncSteps

__all__ = ["Scheduler"]


class Scheduler(VllmScheduler):
    """Schedules the synchronous mode. In the fast mode, the constructor returns a FastScheduler instead."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """One flag serves both modes, as only vLLM knows whether it can schedule asynchronously."""
        vllm_config = args[0] if args else kwargs["vllm_config"]
        check_config(vllm_config, vllm.__version__)
        if vllm_config.scheduler_config.async_scheduling:
            return FastScheduler(*args, **kwargs)
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._budget = Budget(self)  # Drafts get only the tokens of a step that no running or waiting request needs.
        self._sync = SyncSteps(self, self._budget)
        self._failures = self._sync.link.failures
        switch_off_padding(self)  # vLLM would give some new requests a dummy draft of the whole width.

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        with self._failures.guarded("request not tracked"):
            self._sync.add(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        with self._failures.guarded("drafts not applied"):
            if drafts := self._sync.collect():
                # vLLM verifies the drafts in the step that it now plans, and cuts each where its grammar would.
                super().update_draft_token_ids(DraftTokenIds(list(drafts), list(drafts.values())))
        step = super().schedule(*args, **kwargs)
        with self._failures.guarded("queue not read"):
            self._budget.step_planned(step.total_num_scheduled_tokens)
        return step

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._sync.verified = scheduler_output.scheduled_spec_decode_tokens
        outputs = super().update_from_output(scheduler_output, model_runner_output, *args, **kwargs)
        with self._failures.guarded("step not sent"):
            self._sync.send(scheduler_output, model_runner_output)
        self._sync.verified = {}
        return outputs

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        """Ignores the model runner's drafts, which are only placeholders from AgSpec's stub drafters."""

    def shutdown(self) -> None:
        registration.disconnect(self._sync.link)
        super().shutdown()

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        """Every request ends here, also when it is aborted."""
        self._budget.request_ended()
        self._sync.end(request.request_id)
        return super()._free_request(request, *args, **kwargs)
