"""Where vLLM calls a kernel that the CPU build's libraries, or Triton's interpreter, do not have as it expects."""

import torch
from vllm import _cpu_ops
from vllm.lora.ops.torch_ops import lora_ops
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator

from rig.patching import wraps

gpu_worker.kernel_warmup = lambda worker: None  # It compiles and tunes CUDA kernels.
topk_topp_sampler.HAS_TRITON = False
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native  # The CPU's kernel misreads LFM2's queries.


def _gdn_prefill(*args, checkpoint_offsets=None, checkpoint_slots=None, **kwargs):
    assert checkpoint_offsets is None, "the CPU build's kernel takes no checkpoints"
    return torch.ops._C.chunk_gated_delta_rule_cpu(*args, **kwargs)


_cpu_ops.chunk_gated_delta_rule_cpu = _gdn_prefill


@wraps(CPUWorker, "load_model")
def _(load, self, **options):
    load(self, **options)
    for layer in self.get_model().modules():
        if hasattr(layer, "_checkpoint_alignment"):
            layer._checkpoint_alignment = None  # vLLM then splits the prompt instead.


@wraps(AutoRegressiveSpeculator, "_run_multi_step_decode")
def _(decode, self, *args):
    """Its kernel does not check where it stores, on a GPU or here."""
    assert args[-1] <= self.draft_tokens.shape[1], f"{args[-1]} drafted tokens would overrun the drafter's buffer"
    return decode(self, *args)


def _without_padding(multiply, inputs, weights, outputs, adapters, *args):
    """A GPU's LoRA kernels skip the rows that pad a step to its graph."""
    multiply(inputs[: len(adapters)], weights, outputs[: len(adapters)], adapters, *args)


for name in ("bgmv_shrink", "bgmv_expand", "bgmv_expand_slice"):
    wraps(lora_ops, name)(_without_padding)
