"""Commits a step: advances every GDN layer's recurrent state from the step's first token to its last accepted one.

The counts of accepted tokens stay on the device, so the host never waits for them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.triton_utils import triton

from agspec_adapters.vllm.patches.single_state import kernels

_TILE_V = 32
_TILE_CHANNELS = 1024
_VECTOR = 8  # One load takes at most this many elements.


@dataclass(frozen=True)
class SampledBatch:
    """What vLLM has on the device after sampling. Tensors are indexed by row of the batch, unless noted otherwise."""

    rows: range
    """The rows to commit, which include every row that had a draft."""
    requests: Tensor
    """Each row's request slot."""
    sampled: Tensor
    """How many tokens each row sampled."""
    seq_lens: Tensor
    query_starts: Tensor
    computed: Tensor
    """The count of computed tokens for each request slot, including those just accepted."""
    running_columns: Tensor
    """The column of the block table that holds the state, for each request slot. The commit updates this tensor."""


class _LayerTensors(NamedTuple):
    """One layer's tensors, in the order of the kernels' arguments and of the columns of their `offsets`."""

    conv: Tensor
    state: Tensor
    weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    gates: Tensor
    table: Tensor


def conv_of(layer: Any) -> Tensor:
    """Returns a view of the layer's conv state that is indexed by slot, channel and row."""
    return layer.kv_cache[0] if is_conv_state_dim_first() else layer.kv_cache[0].transpose(1, 2)


class Commit:
    def __init__(
        self, layers: Sequence[Any], gates: Sequence[Tensor], tables: Sequence[Tensor], block_size: int
    ) -> None:
        """Takes each layer's gates (GDN's `a` and `b` for each token) and block table. No tensor may move later."""
        tensors = [
            _LayerTensors(
                conv_of(layer), layer.kv_cache[1], layer.conv1d.weight, layer.A_log, layer.dt_bias, layer_gates, table
            )
            for layer, layer_gates, table in zip(layers, gates, tables, strict=True)
        ]
        # Only the block tables may differ in stride.
        layouts = {tuple((each.dtype, each.stride()) for each in own[:-1]) for own in tensors}
        if len(layouts) > 1:
            raise ValueError("the GDN layers differ in layout")
        self._layer = layers[0]
        self._first = tensors[0]
        self._block_size = block_size
        offsets = [[*map(_offset, own, self._first), own.table.stride(0)] for own in tensors]
        self._alignment = math.gcd(_VECTOR, *(each[kernels.STATE.value] for each in offsets))
        self._offsets = torch.tensor(offsets, dtype=torch.int64, device=gates[0].device)

    def __call__(self, step: SampledBatch) -> None:
        layer = self._layer
        conv = self._first.conv
        state = self._first.state
        heads, values, keys = state.shape[1:]
        layers = len(self._offsets)
        rows = len(step.rows)
        batch = (step.requests, step.sampled, step.computed, step.seq_lens)
        kernels.advance_states[heads * triton.cdiv(values, _TILE_V), layers, rows](
            self._offsets, *self._first, *batch, step.query_starts, step.rows.start, self._block_size,
            *conv.stride(), state.stride(0), self._alignment, layer.conv_kernel_size,
            layer.num_k_heads // layer.tp_size, heads, keys, values, layer.beta_scale,
            triton.next_power_of_2(keys), _TILE_V,
        )  # fmt: skip
        # This kernel must run second, since it overwrites rows of the conv state that the first one reads.
        kernels.shift_convs[triton.cdiv(conv.shape[1], _TILE_CHANNELS), layers, rows](
            self._offsets, conv, self._first.table, step.running_columns, *batch, step.rows.start, self._block_size,
            *conv.stride(), layer.conv_kernel_size, conv.shape[1], _TILE_CHANNELS,
        )  # fmt: skip


def _offset(tensor: Tensor, first: Tensor) -> int:
    """Returns how many elements `tensor` starts after `first`."""
    return int((tensor.data_ptr() - first.data_ptr()) // first.element_size())
