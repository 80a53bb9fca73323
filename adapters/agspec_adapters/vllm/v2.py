"""What the V2 model runner needs to verify the scheduler's drafts."""

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from agspec_adapters.vllm.checks import check_scheduler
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
    """Proposes nothing: a speculator never sees what the scheduler knows."""

    def __init__(self, vllm_config: Any, device: Any) -> None:
        check_scheduler(vllm_config)
        shape = (vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens)
        self._nothing = torch.full(shape, _NO_TOKEN, dtype=torch.int64, device=device)

    def init_cudagraph_manager(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to capture."""

    def capture(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to capture."""

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._nothing[: input_batch.num_reqs]


class Worker(PlatformWorker):
    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._stage_drafts(scheduler_output.scheduled_spec_decode_tokens)
        return super().execute_model(scheduler_output, *args, **kwargs)

    def _stage_drafts(self, drafts: dict[str, list[int]]) -> None:
        """The runner takes only the drafts' lengths from the scheduler, and their tokens from its buffer."""
        if not drafts:
            return
        states = self.model_runner.req_states
        buffer = states.draft_tokens
        slots = states.req_id_to_index
        rows = [
            [slots[key], *draft, *[_NO_TOKEN] * (buffer.shape[1] - len(draft))]
            for key, draft in drafts.items()
            if key in slots and draft and draft[0] != _NO_TOKEN
        ]
        if rows:
            # One copy for the batch, from pinned memory so that it does not wait for the device.
            staged = torch.tensor(rows, dtype=buffer.dtype, pin_memory=buffer.is_cuda)
            staged = staged.to(buffer.device, non_blocking=True)
            with torch.inference_mode():
                buffer[staged[:, 0]] = staged[:, 1:]
