"""Brings all layers' states up to the last accepted token. The host never learns how many were accepted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.triton_utils import triton

from agspec_adapters.vllm.patches.single_state import kernels

_TILE_V, _TILE_CHANNELS = 32, 1024
_VECTOR = 8  # The most elements that one load takes.


@dataclass(frozen=True)
class SampledBatch:
    """What vLLM has on the device after sampling. All is by row of the batch, unless it says otherwise."""

    rows: range
    """They include all that had a draft."""
    requests: Any
    sampled: Any
    seq_lens: Any
    query_starts: Any
    computed: Any
    """By request, with the accepted tokens."""
    running_columns: Any
    """By request: the column of the block table that holds its state. The commit updates it."""


def conv_of(layer: Any) -> Any:
    """By slot, channel and row."""
    return layer.kv_cache[0] if is_conv_state_dim_first() else layer.kv_cache[0].transpose(1, 2)


class Commit:
    def __init__(self, layers: Sequence[Any], gates: Sequence[Any], tables: Sequence[Any], block_size: int) -> None:
        """Each layer has its `gates`, by token of the step, and its block table. All must keep their addresses."""
        tensors = [
            (conv_of(layer), layer.kv_cache[1], layer.conv1d.weight, layer.A_log, layer.dt_bias, kept, table)
            for layer, kept, table in zip(layers, gates, tables, strict=True)
        ]
        if len({tuple((each.dtype, each.stride()) for each in own[:-1]) for own in tensors}) > 1:
            raise ValueError("the GDN layers differ in layout")
        self._layer, self._firsts, self._block_size = layers[0], tensors[0], block_size
        offsets = [[*map(_offset, own, self._firsts), own[-1].stride(0)] for own in tensors]
        self._alignment = math.gcd(_VECTOR, *(each[kernels.STATE.value] for each in offsets))
        self._offsets = torch.tensor(offsets, dtype=torch.int64, device=gates[0].device)

    def __call__(self, step: SampledBatch) -> None:
        layer, (conv, state, *_, table) = self._layer, self._firsts
        heads, values, keys = state.shape[1:]
        batch, rest = (step.requests, step.sampled, step.computed, step.seq_lens), (len(self._offsets), len(step.rows))
        kernels.advance_states[heads * triton.cdiv(values, _TILE_V), rest[0], rest[1]](
            self._offsets, *self._firsts, *batch, step.query_starts, step.rows.start, self._block_size,
            *conv.stride(), state.stride(0), self._alignment, layer.conv_kernel_size,
            layer.num_k_heads // layer.tp_size, heads, keys, values, layer.beta_scale,
            triton.next_power_of_2(keys), _TILE_V,
        )  # fmt: skip
        # Only now, as the first kernel reads the rows that this overwrites.
        kernels.shift_convs[triton.cdiv(conv.shape[1], _TILE_CHANNELS), rest[0], rest[1]](
            self._offsets, conv, table, step.running_columns, *batch, step.rows.start, self._block_size,
            *conv.stride(), layer.conv_kernel_size, conv.shape[1], _TILE_CHANNELS,
        )  # fmt: skip


def _offset(tensor: Any, first: Any) -> int:
    return int((tensor.data_ptr() - first.data_ptr()) // first.element_size())
