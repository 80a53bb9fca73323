"""This speculator and worker make the V2 model runner verify AgSpec's drafts, with or without async scheduling."""

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from agspec_adapters.vllm.settings import UnsupportedSetupError

# The CPU's worker patches the GPU's modules, and so must be imported before any of them.
if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
elif current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker
else:
    raise UnsupportedSetupError(f"AgSpec has no worker for the platform {current_platform.device_name}")

from agspec_adapters.vllm.crash_notes import noted
from agspec_adapters.vllm.draft_limits import DraftLimits, own_copy, put_drafts
from agspec_adapters.vllm.fast.steps import FastSteps
from agspec_adapters.vllm.patches import batch_order, model_drafter, seeds
from agspec_adapters.vllm.patches.lockstep import Lockstep
from agspec_adapters.vllm.patches.model_drafter import NO_TOKEN
from agspec_adapters.vllm.protocols import SchedulerOutput
from agspec_adapters.vllm.setup import drafter, registration
from agspec_adapters.vllm.sync.handover import leave_for_scheduler
from agspec_adapters.vllm.worker.staging import Staging
from agspec_adapters.vllm.worker.start_up import StartUp

__all__ = ["Worker"]


class Speculator(BaseSpeculator):
    """Proposes nothing, since the step's tokens are still on their way from the device when `propose` runs."""

    def __new__(cls, vllm_config: Any, device: Any, req_states: Any) -> Any:
        """Returns the user's model drafter instead, if there is one, since the runner must see that drafter's class."""
        registration.check_engine(vllm_config)
        if own := drafter.own_config(vllm_config.speculative_config):
            with noted("building the model drafter"):
                return model_drafter.build(vllm_config, own, device, req_states)
        return super().__new__(cls)

    def __init__(self, vllm_config: Any, device: Any, req_states: Any) -> None:
        shape = (vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens)
        self._nothing = torch.full(shape, NO_TOKEN, dtype=torch.int64, device=device)

    def init_cudagraph_manager(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to capture."""

    def capture(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to capture."""

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._nothing[: input_batch.num_reqs]


class Worker(PlatformWorker):
    """With async scheduling (the fast mode), this worker asks the sidecar for drafts. Otherwise the scheduler does."""

    _start_up: StartUp | None = None
    _limits: DraftLimits | None = None
    _fast: FastSteps | None = None
    _is_serving = False

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # vLLM would take the drafts' lengths to be known only on the device, and so refuse large steps.
        self.model_runner.rejection_sampler.enable_adaptive_verification = False
        seeds.verify_by_sampling(self.model_runner.rejection_sampler)
        batch_order.put_decodes_first()
        self._start_up = self._start_up or StartUp(self)

    @noted("profiling memory")
    def determine_available_memory(self, *args: Any, **kwargs: Any) -> Any:
        return super().determine_available_memory(*args, **kwargs)

    @noted("setting up attention")
    def initialize_from_config(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().initialize_from_config(*args, **kwargs)
        except ValueError as error:
            if "Please lower max_num_seqs" not in str(error):
                raise
            # After any other error, `noted` has `agspec serve` retry with fewer features, which would hide this advice.
            raise UnsupportedSetupError(f"with room for drafts, {error}") from error

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
        assert self._start_up
        self._limits = self._start_up.limits()
        fast = self._fast
        self._fast = None  # Warming up runs made-up requests through `execute_model`.
        with noted("warming up and capturing graphs"):
            times = super().compile_or_warm_up_model(*args, **kwargs)
        self._fast = fast
        if not self._is_serving:
            self._start_up.note_cache()
            if not self.cache_config.enable_extensible_kv_cache:
                self._begin_serving()
        return times

    def extend_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        """Begins serving, since an extensible cache has its final size only after this call."""
        super().extend_kv_cache(*args, **kwargs)
        if not self._is_serving:
            self._begin_serving()

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        planned = scheduler_output.scheduled_spec_decode_tokens
        staging = Staging(self.model_runner.req_states, planned) if planned else None
        step = self._fast.fill(scheduler_output) if self._fast else self._within_limits(scheduler_output)
        if staging:
            staging.copy_to_device(step.scheduled_spec_decode_tokens)
        return super().execute_model(step, *args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = super().sample_tokens(*args, **kwargs)
        if self._fast:
            self._fast.launched(output)
        return output

    def take_draft_token_ids(self) -> Any:
        """Returns the step's drafts, from which the scheduler builds its grammar masks."""
        return (self._fast and self._fast.draft_token_ids()) or super().take_draft_token_ids()

    def shutdown(self) -> None:
        if self._fast:
            self._fast.close()
        self._fast = None
        self._start_up = None
        super().shutdown()

    def _maybe_activate_jit_monitor(self) -> None:
        """Holds the monitor back until AgSpec's start-up check has compiled the kernels for drafts of every length."""
        if self._is_serving:
            super()._maybe_activate_jit_monitor()

    def _begin_serving(self) -> None:
        assert self._start_up
        runner = self.model_runner
        with noted("checking drafts"):
            findings = self._start_up.finish()
        self._limits = findings.limits
        self._is_serving = True
        self._maybe_activate_jit_monitor()
        lockstep = Lockstep(runner, is_uniform=bool(findings.limits.uniform_lens)) if runner.dp_size > 1 else None
        if self.vllm_config.scheduler_config.async_scheduling:
            self._fast = FastSteps(runner, findings, lockstep)
        elif self.is_driver_worker:
            leave_for_scheduler(self.vllm_config, findings.setup)

    def _within_limits(self, step: SchedulerOutput) -> SchedulerOutput:
        """Returns the step with its drafts cut to as many logits as serving can have.

        vLLM keeps as much memory free as warm-up needed. Left alone, warm-up would verify the widest drafts, for as few
        requests as have room for those.
        """
        drafts = step.scheduled_spec_decode_tokens
        if not (self._limits and drafts):
            return step
        depth = drafter.depth_of(self.vllm_config.speculative_config)
        most_logits = max(self._limits.max_tokens, self.model_runner.max_num_reqs * (1 + depth))
        budget = most_logits - len(drafts)
        step = own_copy(step)
        put_drafts(step, self._limits.levelled(self._limits.cut(drafts, budget), step))
        return step
