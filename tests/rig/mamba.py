"""Mamba 2 and short-convolution layers decode and verify with the Triton kernels that a GPU runs."""

from vllm import _cpu_ops
from vllm.model_executor.layers.mamba import mamba_mixer2, short_conv
from vllm.model_executor.layers.mamba.ops import causal_conv1d, mamba_ssm, ssu_dispatch
from vllm.v1.worker.gpu import model_runner

from rig.patching import as_defined, wraps

mamba_mixer2.causal_conv1d_update = short_conv.causal_conv1d_update = as_defined(causal_conv1d, "causal_conv1d_update")
mamba_ssm.selective_state_update = as_defined(mamba_ssm, "selective_state_update")
ssu_dispatch._BACKEND_REGISTRY[ssu_dispatch.MambaBackendEnum.CPU] = ssu_dispatch.TritonSSUBackend
short_conv.ShortConv.forward_native = short_conv.ShortConv.forward_cuda


@wraps(model_runner, "initialize_mamba_ssu_backend")
def _(initialize, *args, use_replayssm):
    """It would refuse ReplaySSM on a CPU, whose Triton kernels need no set-up of their own."""
    initialize(*args)


def _prompts(out, states, x, dt, a, b, c, d, gate, starts, chunk_states, chunk_starts):
    """Token by token. The CPU build's own kernel is older than this vLLM, and saves no state at a chunk's end."""
    assert gate is None
    b, c = (each.float().repeat_interleave(x.shape[1] // each.shape[1], 1) for each in (b, c))
    chunk_ends = {} if chunk_states is None else dict(zip(chunk_starts[1:].tolist(), chunk_states, strict=True))
    decays, inputs = (dt * a).exp(), dt[:, :, None] * x
    for state, start, end in zip(states, starts[:-1].tolist(), starts[1:].tolist(), strict=True):
        for at in range(start, end):
            state.mul_(decays[at, :, None, None]).addcmul_(inputs[at, :, :, None], b[at, :, None])
            out[at] = (state @ c[at, :, :, None])[..., 0] + d[:, None] * x[at]
            if at + 1 in chunk_ends:
                chunk_ends[at + 1].copy_(state)


_cpu_ops.mamba_chunk_scan_fwd_cpu = _prompts
