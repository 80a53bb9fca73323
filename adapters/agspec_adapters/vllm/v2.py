"""What the V2 model runner needs to verify AgSpec's drafts, in both modes."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from agspec_adapters.vllm import drafter, registration
from agspec_adapters.vllm.fast_steps import FastSteps
from agspec_adapters.vllm.graphs import Graphs
from agspec_adapters.vllm.releases import UnsupportedSetupError

__all__ = ["Worker"]

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
elif current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker
else:
    raise UnsupportedSetupError(f"AgSpec has no worker for the platform {current_platform.device_name}")

_NO_TOKEN = -1


class Speculator(BaseSpeculator):
    """Proposes nothing: when it is called, the step's tokens are still on their way from the device."""

    def __new__(cls, vllm_config: Any, device: Any, req_states: Any) -> Any:
        """The user's model drafter takes its place. The runner must see that one's own class."""
        registration.check_engine(vllm_config)
        if own := drafter.own_config(vllm_config.speculative_config):
            return _model_drafter(vllm_config, own, device, req_states)
        return super().__new__(cls)

    def __init__(self, vllm_config: Any, device: Any, req_states: Any) -> None:
        shape = (vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens)
        self._nothing = torch.full(shape, _NO_TOKEN, dtype=torch.int64, device=device)

    def init_cudagraph_manager(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to capture."""

    def capture(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to capture."""

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._nothing[: input_batch.num_reqs]


def _model_drafter(vllm_config: Any, own: Any, device: Any, req_states: Any) -> Any:
    """It runs at its own depth, and only its result is padded to the width."""
    narrow = copy.copy(vllm_config)
    narrow.speculative_config = own
    speculator = init_speculator(narrow, device, req_states)
    propose, width = speculator.propose, vllm_config.num_speculative_tokens

    def propose_padded(*args: Any, **kwargs: Any) -> Any:
        tokens = propose(*args, **kwargs)
        return torch.nn.functional.pad(tokens, (0, width - tokens.shape[1]), value=_NO_TOKEN)

    speculator.propose = propose_padded
    return speculator


class Worker(PlatformWorker):
    """In the synchronous mode the scheduler supplies the drafts. In the fast mode, this asks for them."""

    _graphs: Graphs | None = None
    _fast: FastSteps | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.vllm_config.scheduler_config.async_scheduling and not self._graphs:
            self._graphs = Graphs(self.model_runner)

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
        fast, self._fast = self._fast, None  # Warming up runs made-up requests through `execute_model`.
        times = super().compile_or_warm_up_model(*args, **kwargs)
        if self._graphs:
            self._fast = fast or FastSteps(self.model_runner, self._graphs)
        return times

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        step = self._fast.fill(scheduler_output) if self._fast else scheduler_output
        self._stage_drafts(step.scheduled_spec_decode_tokens)
        return super().execute_model(step, *args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = super().sample_tokens(*args, **kwargs)
        if self._fast:
            self._fast.launched(output)
        return output

    def take_draft_token_ids(self) -> Any:
        """The scheduler builds its grammar masks from these."""
        return (self._fast and self._fast.draft_token_ids()) or super().take_draft_token_ids()

    def shutdown(self) -> None:
        if self._fast:
            self._fast.close()
        self._fast = self._graphs = None
        super().shutdown()

    def _stage_drafts(self, drafts: Mapping[str, list[int]]) -> None:
        """The runner takes only the drafts' lengths from the step, and their tokens from its buffer."""
        if not drafts:
            return
        states = self.model_runner.req_states
        buffer, slots = states.draft_tokens, states.req_id_to_index
        known = [
            (slots[key], draft) for key, draft in drafts.items() if key in slots and draft and draft[0] != _NO_TOKEN
        ]
        if not known:
            return
        # One copy for the batch, from pinned memory so that it does not wait for the device.
        staged = torch.empty(len(known), 1 + buffer.shape[1], dtype=buffer.dtype, pin_memory=buffer.is_cuda)
        rows = staged.numpy()
        rows.fill(_NO_TOKEN)
        for row, (slot, draft) in zip(rows, known, strict=True):
            row[: 1 + len(draft)] = slot, *draft
        staged = staged.to(buffer.device, non_blocking=True)
        with torch.inference_mode():
            buffer[staged[:, 0]] = staged[:, 1:]
