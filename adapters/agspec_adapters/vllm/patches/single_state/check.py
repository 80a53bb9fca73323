"""Compares one GDN state a request with vLLM's state for each drafted token, in one model layer, on its device.

The commit is the pass after sampling that brings the single state up to the last accepted token.
"""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.logger import init_logger
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from agspec_adapters.vllm.patches.single_state.commit import Commit, SampledBatch, conv_of

logger = init_logger("vllm.agspec")

_TOLERANCE = 0.02  # Rounding to 16 bits gives a tenth of this relative error, and one wrong token many times as much.
# A single state may take this many times as long: it moves less memory, but launches from Python blur both timings.
_SLOWER = 1.5
_TIMING_ROUNDS = 3
_BLOCK_SIZE = 1024
_LAST_IN_BLOCK = 1  # The step's token with this index completes a block.


def fault(layers: Sequence[Any], lengths: Sequence[int]) -> str:
    """Tries a step with each of `lengths` tokens a request, and describes the first fault, or returns "".

    Call this before the layers get their cache.
    """
    layer = layers[0]
    cache = getattr(layer, "kv_cache", ())
    try:
        with torch.inference_mode():
            for length in lengths:
                trial = Trial(layer, length, sorted({1, 2, 1 + length // 2, length}))
                gap = trial.gap()
                if not gap <= _TOLERANCE:  # A gap of NaN must fail too.
                    return f"it was {gap:.1%} from vLLM's own layout in a step of {length} tokens"
            ratio = trial.time_ratio(len(layers))
            return f"it took {ratio:.1f} times as long as vLLM's own layout" if ratio > _SLOWER else ""
    except Exception as error:
        logger.exception("AgSpec: a step with a single GDN state failed")
        return f"a step raised {type(error).__name__}: {error}"
    finally:
        layer.kv_cache = cache
        torch.accelerator.empty_cache()  # vLLM is about to measure what is free.


class Trial:
    """One step in a cache of its own, with a request of `length` tokens for each count in `accepted`."""

    def __init__(self, layer: Any, length: int, accepted: Sequence[int]) -> None:
        self._layer = layer
        self._accepted = accepted
        rows = len(accepted)
        tokens = rows * length
        weight = layer.conv1d.weight
        self._random = torch.Generator(weight.device).manual_seed(0)
        # After the null block, each request has a slot for each token in vLLM's layout, and two blocks in ours.
        slots = self._ints(range(1, 1 + rows * (length + 2))).view(rows, -1)
        self._vllm_table = slots[:, :length].contiguous()
        self._blocks = slots[:, length:].contiguous()
        first = _BLOCK_SIZE - 1 - _LAST_IN_BLOCK
        self._single_table = torch.zeros_like(self._vllm_table)
        self._single_table[:, 0] = self._blocks[:, (first + length - 1) // _BLOCK_SIZE]
        kinds = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        layer.kv_cache = tuple(self._normal((1 + slots.numel(), *shape), dtype) for shape, dtype in kinds)
        for states in layer.kv_cache:
            states[self._single_table[:, 0]] = states[self._vllm_table[:, 0]]
        heads, values = layer.kv_cache[1].shape[1:3]
        self._inputs = self._normal((tokens, len(weight)), weight.dtype)
        self._gates = self._normal((tokens, 2, heads), weight.dtype)
        self._output_gate = self._normal((tokens, heads, values), weight.dtype)
        self._step = SampledBatch(
            rows=range(rows),
            requests=self._ints(range(rows)),
            sampled=self._ints(accepted),
            seq_lens=self._ints([first + length] * rows),
            query_starts=self._ints(range(0, tokens + 1, length)),
            computed=self._ints([first + count for count in accepted]),
            running_columns=self._ints([0] * rows),
        )

    def gap(self) -> float:
        """Returns the largest relative error in the outputs, block 0 and the states that a step or prefix hit reads."""
        conv = conv_of(self._layer)
        state = self._layer.kv_cache[1]
        taps = self._layer.conv_kernel_size
        pairs = [(state[0], state[0].clone())]  # The null block must not change.
        pairs.append((self._forward(self._single_table), self._forward(self._vllm_table)))
        self._commit(1)(self._step)
        for slots, blocks, count in zip(self._vllm_table.tolist(), self._blocks.tolist(), self._accepted, strict=True):
            for token in {min(_LAST_IN_BLOCK, count - 1), count - 1}:
                block = blocks[0] if token <= _LAST_IN_BLOCK else blocks[1]
                pairs.append((state[block], state[slots[token]]))
                pairs.append((conv[block, :, : taps - 1], conv[slots[0], :, token : token + taps - 1]))
        gaps = [(found.float() - wanted.float()).norm() / wanted.float().norm() for found, wanted in pairs]
        return float(torch.stack(gaps).max())

    def time_ratio(self, layers: int) -> float:
        """Returns a step's time with a single state over its time in vLLM's layout, for that many such layers."""
        commit = self._commit(layers)

        def seconds(table: Tensor, *, commits: bool) -> float:
            torch.accelerator.synchronize()
            started = time.perf_counter()
            for _ in range(layers):
                self._forward(table)
            if commits:
                commit(self._step)
            torch.accelerator.synchronize()
            return time.perf_counter() - started

        single_s = []
        vllm_s = []
        for _ in range(_TIMING_ROUNDS):
            single_s.append(seconds(self._single_table, commits=True))
            vllm_s.append(seconds(self._vllm_table, commits=False))
        return min(single_s) / min(vllm_s)

    def _commit(self, layers: int) -> Commit:
        return Commit([self._layer] * layers, [self._gates] * layers, [self._blocks] * layers, _BLOCK_SIZE)

    def _forward(self, table: Tensor) -> Tensor:
        """Returns the layer's output, computed by the kernels that it would use while serving."""
        layer = self._layer
        ones = torch.ones_like(self._step.sampled)
        metadata = GDNAttentionMetadata(
            num_prefills=0,
            num_prefill_tokens=0,
            num_decodes=0,
            num_decode_tokens=0,
            num_spec_decodes=len(table),
            num_spec_decode_tokens=len(self._inputs),
            num_actual_tokens=len(self._inputs),
            spec_query_start_loc=self._step.query_starts,
            spec_state_indices_tensor=table,
            spec_sequence_masks=ones.bool(),
            num_accepted_tokens=ones,
        )
        a, b = self._gates.unbind(1)
        inputs = self._inputs.clone()  # The conv kernel overwrites its inputs.
        output = torch.zeros_like(self._output_gate)
        with override_forward_context(ForwardContext({}, {layer.prefix: metadata}, {})):
            if layer.enable_fused_gdn_spec_decode:
                layer._forward_core_fused_norm(inputs, b, a, self._output_gate, output)
            else:
                layer._forward_core(inputs, b, a, output)
        return output

    def _ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._random.device)

    def _normal(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self._random.device, generator=self._random)
