"""Compares a single state and its commit with vLLM's own layout, in one of the model's layers, on its device."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.logger import init_logger
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from agspec_adapters.vllm.patches.single_state.commit import Commit, SampledBatch, conv_of

logger = init_logger("vllm.agspec")

_TOLERANCE = 0.02  # Relative. Rounding to 16 bits gives a tenth of it, and one wrong token many times as much.
_SLOWER = 1.5  # Launching from Python blurs both timings. A sound commit moves a fraction of the memory.
_TIMING_ROUNDS = 3
_BLOCK_SIZE = 1024
_LAST_IN_BLOCK = 1  # The token of the step that completes a block.


def fault(layers: Sequence[Any], lengths: Sequence[int]) -> str:
    """Empty if there is none. `lengths`: of the steps to try, in order. Call it before the layers get their cache."""
    layer, cache = layers[0], getattr(layers[0], "kv_cache", ())
    try:
        with torch.inference_mode():
            for length in lengths:
                trial = Trial(layer, length, sorted({1, 2, 1 + length // 2, length}))
                if not (gap := trial.gap()) <= _TOLERANCE:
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
    """A step of `length` tokens for each count of accepted ones, in a cache of its own."""

    def __init__(self, layer: Any, length: int, accepted: Sequence[int]) -> None:
        self._layer, self._length, self._accepted = layer, length, accepted
        rows, tokens, weight = len(accepted), len(accepted) * length, layer.conv1d.weight
        self._random = torch.Generator(weight.device).manual_seed(0)
        # The null block, then each request's slot for each token, and its two blocks.
        slots = self._ints(range(1, 1 + rows * (length + 2))).view(rows, -1)
        self._own_table, self._blocks = slots[:, :length].contiguous(), slots[:, length:].contiguous()
        first = _BLOCK_SIZE - 1 - _LAST_IN_BLOCK
        self._single_table = torch.zeros_like(self._own_table)
        self._single_table[:, 0] = self._blocks[:, (first + length - 1) // _BLOCK_SIZE]
        kinds = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        layer.kv_cache = tuple(self._normal((1 + slots.numel(), *shape), dtype) for shape, dtype in kinds)
        for states in layer.kv_cache:
            states[self._single_table[:, 0]] = states[self._own_table[:, 0]]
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
        """The largest, in the outputs, in the states that a later step or a prefix hit would read, and in block 0."""
        conv, state, taps = conv_of(self._layer), self._layer.kv_cache[1], self._layer.conv_kernel_size
        pairs = [(state[0], state[0].clone()), (self._forward(self._single_table), self._forward(self._own_table))]
        self._commit(1)(self._step)
        for own, blocks, count in zip(self._own_table.tolist(), self._blocks.tolist(), self._accepted, strict=True):
            for token in {min(_LAST_IN_BLOCK, count - 1), count - 1}:
                block = blocks[token > _LAST_IN_BLOCK]
                pairs.append((state[block], state[own[token]]))
                pairs.append((conv[block, :, : taps - 1], conv[own[0], :, token : token + taps - 1]))
        gaps = [(found.float() - wanted.float()).norm() / wanted.float().norm() for found, wanted in pairs]
        return float(torch.stack(gaps).max())

    def time_ratio(self, layers: int) -> float:
        """Of a single state to vLLM's own layout, in a model of that many such layers."""
        commit = self._commit(layers)

        def seconds(table: Any, finish: Callable[[SampledBatch], object]) -> float:
            torch.accelerator.synchronize()
            started = time.perf_counter()
            for _ in range(layers):
                self._forward(table)
            finish(self._step)
            torch.accelerator.synchronize()
            return time.perf_counter() - started

        rounds = [(seconds(self._single_table, commit), seconds(self._own_table, id)) for _ in range(_TIMING_ROUNDS)]
        single, own = map(min, zip(*rounds, strict=True))
        return float(single / own)

    def _commit(self, layers: int) -> Commit:
        return Commit([self._layer] * layers, [self._gates] * layers, [self._blocks] * layers, _BLOCK_SIZE)

    def _forward(self, table: Any) -> Any:
        """By the kernels that the layer would take while serving."""
        layer, rows, tokens = self._layer, len(table), len(self._inputs)
        ones = torch.ones_like(self._step.sampled)
        metadata = GDNAttentionMetadata(
            *(0, 0, 0, 0, rows, tokens, tokens),
            spec_query_start_loc=self._step.query_starts,
            spec_state_indices_tensor=table,
            spec_sequence_masks=ones.bool(),
            num_accepted_tokens=ones,
        )
        # The conv kernel overwrites its inputs.
        (a, b), inputs, output = self._gates.unbind(1), self._inputs.clone(), torch.zeros_like(self._output_gate)
        with override_forward_context(ForwardContext({}, {layer.prefix: metadata}, {})):
            if layer.enable_fused_gdn_spec_decode:
                layer._forward_core_fused_norm(inputs, b, a, self._output_gate, output)
            else:
                layer._forward_core(inputs, b, a, output)
        return output

    def _ints(self, values: Sequence[int]) -> Any:
        return torch.tensor(values, dtype=torch.int32, device=self._random.device)

    def _normal(self, shape: Sequence[int], dtype: Any) -> Any:
        return torch.randn(shape, dtype=dtype, device=self._random.device, generator=self._random)
