"""Starts the CPU worker as the GPU's does: memory profiling with its trial capture, warm-up, and capture."""

import time

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.cpu import shm
from vllm.v1.worker.cpu_worker import CPUWorker

import rig.attention
import rig.collectives
import rig.gdn
import rig.kernels
import rig.mamba  # noqa: F401
from rig.patching import wraps


@wraps(CPUWorker, "determine_available_memory")
def _(determine, self):
    with set_current_vllm_config(self.vllm_config):
        self.model_runner.profile_run()
        self.model_runner.profile_cudagraph_memory()
    return determine(self)


class Event(shm._EventPlaceholder):
    """Adaptive verification times its steps with these."""

    def __init__(self, *args, **kwargs):
        super().__init__()
        self.record = lambda *stream: setattr(self, "at", time.perf_counter())

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)


torch.Event = Event
CPUWorker.compile_or_warm_up_model = gpu_worker.Worker.compile_or_warm_up_model
