"""GDN layers decode and verify with the Triton kernels that a GPU runs.

The interpreter cannot compute in bfloat16, so that type keeps the CPU build's kernels.
"""

import sys

import torch
from triton import language
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as layers
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from agspec_adapters.vllm.patches.single_state import check
from agspec_adapters.vllm.versions import installed_version
from rig.patching import as_defined

check._SLOWER = 10  # The interpreter's time goes by lines of a kernel, not by memory.
# They took these functions from Triton before the interpreter replaced them.
for module in [each for name, each in sys.modules.items() if ".flash_linear_attention." in name]:
    for name in {"exp", "exp2", "log", "log2"} & vars(module).keys():
        setattr(module, name, lambda x, name=name: getattr(language, name)(x))

layers.causal_conv1d_update = as_defined(causal_conv1d, "causal_conv1d_update")


def _core(
    mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor, layer_name: LayerNameType
) -> None:
    context = get_forward_context()
    if mixed_qkv.dtype == torch.bfloat16 or context.attn_metadata is None:
        _cpu_core(mixed_qkv, b, a, core_attn_out, layer_name)
    else:
        context.no_compile_layers[_resolve_layer_name(layer_name)]._forward_core(mixed_qkv, b, a, core_attn_out)


_cpu_core, gdn_attention.cpu_gdn_attention_core = gdn_attention.cpu_gdn_attention_core, _core


def _prompts(q, k, v, g, beta, initial_state, cu_seqlens, **unused):
    """Token by token. The chunked kernels tune themselves on a GPU."""
    states, outputs = initial_state.float().clone(), torch.zeros_like(v)
    q, k = (each[0].float().repeat_interleave(v.shape[2] // k.shape[2], 1) for each in (q, k))
    for state, start, end in zip(states, cu_seqlens[:-1].tolist(), cu_seqlens[1:].tolist(), strict=True):
        for at in range(start, end):
            state *= g[0, at].exp()[:, None, None]
            error = beta[0, at, :, None] * (v[0, at] - (state @ k[at, :, :, None])[..., 0])
            state += error[:, :, None] * k[at, :, None]
            outputs[0, at] = (state @ q[at, :, :, None])[..., 0] / k.shape[-1] ** 0.5
    return outputs, states


layers.fla_chunk_gated_delta_rule = _prompts


def _initial_states(state, indices, has_initial_state):
    return state[indices] * has_initial_state.view(-1, *[1] * (state.ndim - 1))


def _store_states(state, new_states, indices):
    state[indices] = new_states.to(state.dtype)


# In vLLM 0.35 the kernels for these two refuse a CPU.
if installed_version().startswith("0.35"):
    layers.gather_initial_states = _initial_states
    layers.scatter_states = _store_states
