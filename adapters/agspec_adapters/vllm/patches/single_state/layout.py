"""Has a model runner keep one recurrent state for each request, instead of one for each drafted token.

After sampling, a commit advances that state over the accepted tokens. Every hook here is private to vLLM.

Replaces:
    vllm.v1.worker.gpu.model_runner:GPUModelRunner.initialize_kv_cache
    vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState.prepare_attn
    vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState.postprocess_state
    vllm.model_executor.layers.mamba.abstract:MambaBase.get_kv_cache_config
    vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention._forward_core
    vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention._forward_core_decode_spec_fused_norm
Test: tests/e2e/test_single_state.py::test_a_blocks_end_in_a_draft_a_prefix_hit_on_it_an_abort_and_preemption
Needless with: a ReplaySSM for GDN layers that verifies more than 7 drafted tokens.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, get_layers_from_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from agspec_adapters.vllm.patches.single_state.commit import Commit, SampledBatch
from agspec_adapters.vllm.setup.recurrent import FUSED_WIDTH

_ENDLESS = 1 << 30  # This block size stands for a state that never leaves its block, as without prefix caching.


def table_columns(width: int) -> list[int]:
    """Returns the column counts of the tables of state slots, for drafts of up to `width` tokens.

    A step gets the first table that holds its longest query, since the conv kernel's tile grows with the table.
    """
    return sorted({1 + min(width, each) for each in (1, FUSED_WIDTH, width)})


def gdn_layers(runner: Any) -> list[Any]:
    """Returns the model's GDN layers, or an empty list if it has any other kind of recurrent layer."""
    layers = get_layers_from_vllm_config(runner.vllm_config, MambaBase).values()
    return list(layers) if all(isinstance(layer, QwenGatedDeltaNetAttention) for layer in layers) else []


class Layout:
    def __init__(self, runner: Any, layers: Sequence[Any], spare_states: int = 0) -> None:
        """Patches `runner`. With `spare_states`, that many drafted tokens keep a state each, and no commit runs."""
        self._runner = runner
        self._layers = layers
        self._spare = spare_states
        width = runner.num_speculative_steps
        state = runner.model_state
        self._columns = [1 + width] if spare_states else table_columns(width)
        # All tables of a cache group lie in one buffer. Each is kept up to date, so no graph can read a stale slot.
        sizes = [runner.max_num_reqs * columns for columns in self._columns]
        self._starts = [0, *itertools.accumulate(sizes[:-1])]
        rows = torch.arange(runner.max_num_reqs)[:, None]
        saved_columns = torch.arange(1 + spare_states)
        tables = zip(self._starts, self._columns, strict=True)
        cells = [start + rows * columns + saved_columns for start, columns in tables]
        self._slot_cells = torch.stack(cells).to(runner.device)
        self._buffers = {
            layer.prefix: torch.zeros(sum(sizes), dtype=torch.int32, device=runner.device) for layer in layers
        }
        self._batch: Any = None
        self._commit: Commit | None = None
        self._initialize = runner.initialize_kv_cache
        self._prepare = state.prepare_attn
        runner.initialize_kv_cache = self._initialize_builders
        state.prepare_attn = self._prepare_tables
        for layer in layers:
            layer.get_kv_cache_config = functools.partial(self._with_fewer_blocks, layer.get_kv_cache_config)
        if spare_states:
            return
        shape = (len(layers), runner.max_num_tokens, 2, len(layers[0].A_log))
        self._gates = torch.zeros(shape, dtype=runner.model_config.dtype, device=runner.device)
        self._unread_columns = torch.zeros(runner.max_num_reqs, dtype=torch.int32, device=runner.device)
        self._postprocess = state.postprocess_state
        state.postprocess_state = self._commit_accepted
        for layer, gates in zip(layers, self._gates, strict=True):
            for name in ("_forward_core", "_forward_core_decode_spec_fused_norm"):
                setattr(layer, name, _keeping_gates(getattr(layer, name), layer.prefix, gates))

    def _with_fewer_blocks(self, configure: Callable[[Any], Any], config: Any) -> Any:
        own = configure(config)
        fewer = own.manager_config.replace_params(num_speculative_blocks=self._spare)
        return dataclasses.replace(own, manager_config=fewer)

    def _initialize_builders(self, *args: Any, **kwargs: Any) -> None:
        self._initialize(*args, **kwargs)
        self._commit = None
        for groups in self._runner.attn_groups:
            for group in groups:
                if group.layer_names[0] not in self._buffers:
                    continue
                builder = group.get_metadata_builder(0)
                builder.num_speculative_blocks = self._spare
                builder.num_spec = self._spare
                builder.spec_state_indices_tensor = builder.spec_state_indices_tensor[:, : 1 + self._spare]

    def _prepare_tables(self, batch: Any, mode: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns vLLM's attention metadata, with each table of state slots padded by zeros to the longest query.

        The kernels save the state after a token to the slot in that token's column, unless that slot is 0.
        """
        by_layer = self._prepare(batch, mode, *args, **kwargs)
        self._batch = batch
        is_graph = mode == CUDAGraphMode.FULL or kwargs.get("for_capture")
        for name, buffer in self._buffers.items():
            metadata = by_layer.get(name)
            if metadata is None or metadata.spec_state_indices_tensor is None:
                continue
            slots = metadata.spec_state_indices_tensor
            if (
                slots.shape[1] > 1 + self._spare
            ):  # A group's layers share their metadata, and this one is padded already.
                continue
            if is_graph and batch.max_query_len:
                longest = batch.max_query_len
            else:
                verifies = metadata.spec_sequence_masks_cpu[: batch.num_reqs].numpy()
                longest = batch.num_scheduled_tokens[verifies].max()
            metadata.may_have_drafts = longest > 1
            tables = zip(self._starts, self._columns, strict=True)
            start, columns = next((start, columns) for start, columns in tables if columns >= longest)
            buffer[self._slot_cells[:, : len(slots)]] = slots
            metadata.spec_state_indices_tensor = buffer[start : start + len(slots) * columns].view(-1, columns)
        return by_layer

    def _commit_accepted(self, requests: Tensor, sampled: Tensor, computed: Tensor) -> None:
        batch = self._batch
        state = self._runner.model_state
        if batch.num_draft_tokens:
            (drafted,) = batch.num_draft_tokens_per_req.nonzero()
            running = state._mamba_state_idx_gpu if state.prefix_caching else self._unread_columns
            rows = range(int(drafted[0]), int(drafted[-1]) + 1)
            self._commit = self._commit or self._new_commit()
            self._commit(
                SampledBatch(rows, requests, sampled, batch.seq_lens, batch.query_start_loc, computed, running)
            )
        self._postprocess(requests, 1, computed)  # The states are now as plain decoding would have left them.

    def _new_commit(self) -> Commit:
        runner = self._runner
        tables: dict[str, Tensor] = {}
        for groups, table in zip(runner.attn_groups, runner.block_tables.input_block_tables, strict=True):
            for group in groups:
                tables.update(dict.fromkeys(group.layer_names, table))
        block_size = runner.cache_config.mamba_block_size if runner.model_state.prefix_caching else _ENDLESS
        return Commit(self._layers, list(self._gates), [tables[layer.prefix] for layer in self._layers], block_size)


def _keeping_gates(forward: Callable[..., None], name: str, gates: Tensor) -> Callable[..., None]:
    """Returns a `forward` that also saves the gates `a` and `b` for the commit. The conv state has its other inputs."""

    def keep_and_forward(mixed_qkv: Tensor, b: Tensor, a: Tensor, *args: Any, **kwargs: Any) -> None:
        metadata = (get_forward_context().attn_metadata or {}).get(name)
        if getattr(metadata, "may_have_drafts", False):
            torch.stack((a, b), 1, out=gates[: len(a)])
        forward(mixed_qkv, b, a, *args, **kwargs)

    return keep_and_forward
