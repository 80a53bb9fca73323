"""Runs the user's speculator, such as EAGLE, inside an engine that is sized for AgSpec's longer drafts.

The depth is the user's `num_speculative_tokens`, and the width is the engine's.

Replaces:
    vllm.config.vllm:VllmConfig._set_cudagraph_sizes
    vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.dispatch
    vllm.v1.worker.gpu.attn_utils:build_attn_metadata
    vllm.v1.worker.gpu.spec_decode.speculator:BaseSpeculator.propose
    vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.load_model
    vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator._build_attn_metadata
    vllm.v1.worker.gpu.spec_decode.dflash.speculator:DFlashSpeculator._num_graph_context_tokens
Test: tests/e2e/test_graphs.py::test_a_drafter_proposes_what_it_does_alone_without_graphs
Needless with: two settings in place of `num_speculative_tokens`: the drafter's depth, and the verifier's width.
"""

import copy
import functools
from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode import init_speculator, speculator
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from agspec_adapters.vllm.crash_notes import noted
from agspec_adapters.vllm.patches.graphs import FREE_TOKENS, longest_query
from agspec_adapters.vllm.protocols import BatchExecutionDescriptor

NO_TOKEN = -1


def build(vllm_config: Any, own: Any, device: Any, req_states: Any) -> Any:
    """Returns the user's speculator, with proposals padded to the width. `own` is its config without AgSpec."""
    _keep_graph_sizes(vllm_config)
    narrow = copy.copy(vllm_config)
    narrow.speculative_config = own
    drafter = init_speculator(narrow, device, req_states)
    drafter.load_model = noted("loading the model drafter")(drafter.load_model)
    width = vllm_config.num_speculative_tokens
    depth = own.num_speculative_tokens
    if isinstance(drafter, StandaloneARSpeculator):
        _replay_ragged_first_passes(drafter)
    if isinstance(drafter, DFlashSpeculator):
        _capture_more_context(drafter, width)
    propose = drafter.propose

    def propose_padded(*args: Any, num_speculative_tokens: int | None = None, **kwargs: Any) -> torch.Tensor:
        # Warm-up and dummy runs ask for the width, which is more than the drafter's buffers hold.
        wanted = depth if num_speculative_tokens is None else min(depth, num_speculative_tokens)
        tokens = propose(*args, num_speculative_tokens=wanted, **kwargs)
        return torch.nn.functional.pad(tokens, (0, width - tokens.shape[1]), value=NO_TOKEN)

    drafter.propose = propose_padded
    return drafter


def _keep_graph_sizes(vllm_config: Any) -> None:
    """Stops vLLM from sizing the graphs again when a drafter rebuilds the config, which would fail for the depth."""
    size_graphs = type(vllm_config)._set_cudagraph_sizes
    sized = vllm_config.compilation_config

    def size_others(config: Any) -> None:
        if config.compilation_config is not sized:
            size_graphs(config)

    type(vllm_config)._set_cudagraph_sizes = size_others


def _replay_ragged_first_passes(drafter: Any) -> None:
    """Tells the method `draft_model` its longest query, or no graph for queries of mixed lengths would ever match."""
    propose = drafter.propose
    build_metadata = drafter._build_attn_metadata
    build_all = speculator.build_attn_metadata

    def propose_with_bound(batch: Any = None, *args: Any, **kwargs: Any) -> Any:
        batch = batch or kwargs.pop("input_batch")
        manager = getattr(drafter, "prefill_cudagraph_manager", None)
        if not (manager and batch.decode_graph_eligible):
            return propose(batch, *args, **kwargs)
        dispatch = type(manager).dispatch
        longest = int(batch.num_scheduled_tokens.max()) + 1
        manager.dispatch = lambda *sizes, **rest: dispatch(manager, *sizes, **rest | {"max_query_len": longest})
        try:
            return propose(batch, *args, **kwargs)
        finally:
            del manager.dispatch

    def build_for_graph(*args: Any, batch_desc: BatchExecutionDescriptor, **kwargs: Any) -> Any:
        """FlashAttention 3 plans for the longest query, and its plan must suit the kernel that was captured."""
        if batch_desc.cg_mode.name == "FULL":
            bound = {"max_query_len": longest_query(batch_desc)}
            speculator.build_attn_metadata = lambda **metadata: build_all(**metadata | bound)
        try:
            return build_metadata(*args, batch_desc=batch_desc, **kwargs)
        finally:
            speculator.build_attn_metadata = build_all

    drafter.propose = propose_with_bound
    drafter._build_attn_metadata = build_for_graph


def _capture_more_context(drafter: Any, width: int) -> None:
    """Lets DFlash's graph take in more than its depth + 1 verified tokens a request. The rest run eagerly before it.

    Every step pays for all of the graph's rows, so the graph grows only while a GPU's time barely depends on them.
    """
    own_rows = drafter._num_graph_context_tokens

    @functools.cache
    def rows(requests: int) -> int:
        cheap_rows = min(requests * (width + 1), 2 * FREE_TOKENS, drafter.max_num_tokens)
        return int(max(own_rows(requests), cheap_rows))

    drafter._num_graph_context_tokens = rows
    staging = drafter._aux_staging
    if staging is not None:
        drafter._aux_staging = staging.new_zeros(rows(drafter.max_num_reqs), staging.shape[1])
