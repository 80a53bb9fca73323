"""Keeps full CUDA graphs for decode steps whose drafts differ in length, and for those without drafts.

By itself, vLLM captures full graphs only for steps in which every request drafts the whole width,
which is `num_speculative_tokens`. A model drafter (EAGLE, MTP) may run beside AgSpec, and drafts `depth` tokens.
A uniform graph needs all requests to have one query length. A ragged graph lets the lengths differ, up to a bound.

Replaces:
    vllm.v1.worker.gpu.model_runner:GPUModelRunner.initialize_kv_cache
    vllm.v1.worker.gpu.model_runner:GPUModelRunner.capture_model
    vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs
    vllm.v1.attention.backends.mamba_attn:BaseMambaAttentionMetadataBuilder.build_for_cudagraph_capture
Test: tests/e2e/test_graphs.py::test_in_bfloat16_with_a_rejection_at_every_position
Needless with: a way for a speculator to list the query lengths that it needs graphs for.
"""

import dataclasses
import enum
import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.config.compilation import decode_cudagraph_capture_max_tokens, varlen_decode_cudagraph_capture_grid
from vllm.distributed.parallel_state import get_world_group
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator

from agspec_adapters.vllm.draft_limits import MAX_STEP_TOKENS, DraftLimits
from agspec_adapters.vllm.protocols import BatchExecutionDescriptor, SchedulerOutput
from agspec_adapters.vllm.setup import drafter, graph_plan
from agspec_adapters.vllm.setup.graph_plan import Plan

logger = init_logger("vllm.agspec")

FREE_TOKENS = 64  # Padding a step up to this size costs a GPU next to nothing, so few graphs will do.

_Table = dict[Any, list[BatchExecutionDescriptor]]
"""A CudaGraphManager keeps its graphs' descriptors in several such tables, each with its own kind of key."""


class Level(enum.IntEnum):
    """Says which graphs are in use. Each level gives up more of them than the one before."""

    ALL = 0
    UNDRAFTED = 1
    """Only steps without drafts replay full graphs."""
    PIECEWISE = 2
    NONE = 3


class _Listed(NamedTuple):
    """A CudaGraphManager's dispatch tables with all of its graphs, from which each level takes its part."""

    undrafted_len: int
    candidates: _Table
    decode_descs: _Table


class Graphs:
    """Decides which graphs a model runner captures, each time it sets up attention, and which ones it replays."""

    def __init__(self, runner: Any, level: Level, short_width: int | None = None) -> None:
        """Steps with no draft longer than `short_width` have faster kernels, and so get graphs of their own."""
        self.level = level
        self.capture_error = ""
        self.last_mode = CUDAGraphMode.NONE
        """The graph mode in which the last step ran."""
        self._runner = runner
        self._short_width = short_width
        self._planned = Plan("none", "")
        self._depth = drafter.depth_of(runner.speculative_config)
        width = runner.num_speculative_steps
        self._uniform_lens = sorted({self._depth, width, *(2**power - 1 for power in range(width.bit_length()))})
        self._user_chose_ragged = runner.speculative_config.enable_adaptive_verification
        self._listed: dict[CudaGraphManager, _Listed] = {}
        self._initialize = runner.initialize_kv_cache
        self._capture = runner.capture_model
        self._prepare = runner.prepare_inputs
        runner.initialize_kv_cache = self._initialize_for_drafts
        runner.capture_model = self._capture_or_step_down
        runner.prepare_inputs = self._prepare_for_graph

    @property
    def plan(self) -> Plan:
        if self.level == Level.ALL:
            return self._planned
        mode = CUDAGraphMode.NONE if self.level == Level.NONE else self._runner.cudagraph_manager.cudagraph_mode
        return graph_plan.without_full_graphs(mode, "stepped down")

    @property
    def needs_exact_counts(self) -> bool:
        """Whether the host must know each context's exact length, as a back end that runs drafts as prompts does."""
        return self._planned.kind != "ragged" and any(
            builder.reorder_batch_threshold is not None and not _decodes_ragged(builder) for builder in self._builders()
        )

    @property
    def longest_decoded_draft(self) -> int:
        """An MLA back end runs any draft longer than this as a prompt, which expands the request's whole context."""
        builders = [each for each in self._builders() if hasattr(each, "query_len_support")]
        return min((each.reorder_batch_threshold - 1 for each in builders), default=sys.maxsize)

    def limits(self, width: int) -> DraftLimits:
        """Returns the limits that the graphs in use and the attention back ends put on drafts of up to `width`."""
        runner = self._runner
        # Uniform graphs need drafts of one length only in steps without a prompt. An MLA back end without ragged
        # decoding needs them always, as it would run the other drafts as prompts, which expands the whole context.
        pads_always = runner.model_config.use_mla and self.needs_exact_counts
        pads = pads_always or (runner.scheduler_config.async_scheduling and self.plan.kind == "uniform")
        largest = decode_cudagraph_capture_max_tokens(runner.compilation_config)
        lens = tuple(length for length in self._uniform_lens if length <= width) if pads else ()
        return DraftLimits(width, largest or sys.maxsize, lens, pads_always)

    def captured(self) -> list[BatchExecutionDescriptor]:
        """Returns the descriptors of the model's graphs that are in use."""
        manager = self._runner.cudagraph_manager
        lists = [*manager._candidates.values(), *manager._decode_descs.values()]
        return list({desc for descs in lists for desc in descs})

    def draft_sizes(self) -> list[int]:
        """Returns the token counts to which a step with drafts is padded."""
        descs = [each for each in self.captured() if each.uniform_token_count != 1]
        full = [each for each in descs if each.cg_mode == CUDAGraphMode.FULL]
        return sorted({each.num_tokens for each in full or descs})

    def use(self, level: Level) -> None:
        """Switches to the level that was captured, or to any with fewer graphs. Neither needs a new capture."""
        self.level = level
        for manager, listed in self._listed.items():
            manager._candidates = _at_level(listed.candidates, level, listed.undrafted_len)
            manager._decode_descs = _at_level(listed.decode_descs, level, listed.undrafted_len)
        for manager in self._drafter_managers():
            has_graphs = bool(manager.graphs) or manager in self._listed
            manager._graphs_captured = has_graphs and level < Level.NONE

    def drop_drafters(self) -> None:
        """Makes the model drafter run without graphs."""
        for manager in self._drafter_managers():
            manager._graphs_captured = False

    def _drafter_managers(self) -> list[CudaGraphManager]:
        return [each for each in vars(self._runner.speculator).values() if isinstance(each, CudaGraphManager)]

    def _builders(self) -> list[Any]:
        return [group.get_metadata_builder(0) for groups in self._runner.attn_groups for group in groups]

    def _initialize_for_drafts(self, *args: Any, **kwargs: Any) -> None:
        runner = self._runner
        compilation = runner.compilation_config
        with set_current_vllm_config(runner.vllm_config):
            plan = graph_plan.choose(runner, self._user_chose_ragged)
        if compilation.cudagraph_mode.has_full_cudagraphs() and compilation.decode_cudagraph_capture_request_sizes:
            _cover_short_drafts(compilation, runner.max_num_reqs)
        most_tokens = MAX_STEP_TOKENS
        if self._depth:
            # A model drafter keeps its graphs. A separate draft model reads one token more than the verifier.
            most_tokens = max(most_tokens, runner.max_num_reqs * (2 + self._depth))
        if decode_cudagraph_capture_max_tokens(compilation) > most_tokens:
            compilation.max_decode_cudagraph_capture_tokens = most_tokens

        self._initialize(*args, **kwargs)

        for builder in self._builders():
            capture = type(builder).build_for_cudagraph_capture
            if capture is BaseMambaAttentionMetadataBuilder.build_for_cudagraph_capture:
                builder.build_for_cudagraph_capture = functools.partial(_build_for_any_query_len, builder)
        mode = runner.cudagraph_manager.cudagraph_mode
        if plan.kind in ("ragged", "uniform") and not mode.has_full_cudagraphs():
            plan = graph_plan.without_full_graphs(mode, graph_plan.why_vllm_dropped_full_graphs(runner))
            logger.warning_once("AgSpec: no step will replay a full CUDA graph: %s", plan.reason)
        elif plan.kind == "uniform" and not runner.scheduler_config.async_scheduling:
            plan = graph_plan.without_full_graphs(mode, "the synchronous mode does not bring drafts to one length")
        self._planned = plan
        self._listed = {}
        self._list_graphs(runner.cudagraph_manager, undrafted_len=1)
        # A model drafter's first pass reads the whole verified draft, in the layout of the verifier's graph.
        is_modular = isinstance(runner.speculator, MultiModuleMTPSpeculator)
        name = "cudagraph_manager" if is_modular else "prefill_cudagraph_manager"
        if manager := getattr(runner.speculator, name, None):
            self._list_graphs(manager, undrafted_len=manager.decode_query_len - self._depth)

    def _list_graphs(self, manager: CudaGraphManager, undrafted_len: int) -> None:
        """Has `manager` list the planned graphs. `undrafted_len` is its query length in a step without drafts."""
        if manager.cudagraph_mode.has_full_cudagraphs():
            usual_counts = manager.compilation_config.decode_cudagraph_capture_request_sizes or []
            # Steps that the engine would run without AgSpec are padded no more than they would be there.
            counts = {undrafted_len: usual_counts}
            if self._planned.kind == "uniform":
                for length in self._uniform_lens[1:]:
                    query_len = undrafted_len + length
                    sizes = usual_counts if length == self._depth else _coarse_sizes(manager.compilation_config)
                    counts[query_len] = _request_counts(sizes, query_len, manager.max_num_reqs)
            manager.decode_query_len = undrafted_len + self._runner.num_speculative_steps
            _rebuild_tables(manager, self._planned.kind == "ragged", counts)
            if self._short_width:
                _add_short_graphs(manager, undrafted_len + self._short_width)
        self._listed[manager] = _Listed(undrafted_len, manager._candidates, manager._decode_descs)

    def _capture_or_step_down(self, *args: Any, **kwargs: Any) -> Any:
        while True:
            self.use(self.level)
            for manager, listed in self._listed.items():
                manager._capture_descs = _at_level(manager._capture_descs, self.level, listed.undrafted_len)
            for manager in [self._runner.cudagraph_manager, *self._drafter_managers()]:
                manager._graphs_captured = False
            try:
                return self._capture(*args, **kwargs)
            except Exception as error:
                # Other ranks may be waiting in a collective, so only a restart can bring them together again.
                if self.level >= Level.PIECEWISE or get_world_group().world_size > 1:
                    raise
                logger.exception("AgSpec: a capture failed, and is tried again with simpler graphs")
                self.level = Level(self.level + 1)
                self.capture_error = f"{type(error).__name__}: {error}"
            for manager in [self._runner.cudagraph_manager, *self._drafter_managers()]:
                manager.release_graphs()

    def _prepare_for_graph(
        self, step: SchedulerOutput, states: Any, desc: BatchExecutionDescriptor, *args: Any, **kwargs: Any
    ) -> Any:
        batch = self._prepare(step, states, desc, *args, **kwargs)
        self.last_mode = desc.cg_mode
        if desc.cg_mode == CUDAGraphMode.FULL:
            # FlashAttention 3 plans for the longest query, and its plan must suit the kernel that was captured.
            batch.max_query_len = longest_query(desc)
        return batch


def longest_query(desc: BatchExecutionDescriptor) -> int:
    """Returns the longest query for which a full graph was captured."""
    return int(desc.max_query_len or desc.uniform_token_count or desc.num_tokens)


def _build_for_any_query_len(builder: Any, metadata: Any) -> Any:
    """Replaces vLLM's method for Mamba 2 and short convolutions, which asserts that drafts have the whole width."""
    return builder.build(0, metadata, num_accepted_tokens=metadata.query_start_loc.diff())


def _rebuild_tables(manager: CudaGraphManager, is_ragged: bool, request_counts: Mapping[int, list[int]]) -> None:
    """Has `manager` list its graphs again, with a uniform one for each query length and each of its request counts."""
    manager._candidates = {}
    manager._decode_descs = {}
    manager._capture_descs = {}
    manager.decode_max_reqs = {}
    manager.varlen_decode = is_ragged
    manager._init_candidates()
    full = manager._capture_descs.pop(CUDAGraphMode.FULL, [])

    # In one call, vLLM lists either ragged or uniform graphs, for one list of counts. Dispatch prefers uniform ones.
    mode = manager.cudagraph_mode
    manager.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    manager.varlen_decode = False
    for query_len, counts in request_counts.items():
        manager.decode_max_reqs = {query_len: manager.max_num_reqs}
        manager.decode_request_sizes = counts
        manager._init_candidates()
        full += manager._capture_descs.pop(CUDAGraphMode.FULL, [])
    manager.cudagraph_mode = mode
    manager._capture_descs[CUDAGraphMode.FULL] = sorted(full, key=lambda desc: -desc.num_tokens)


def _add_short_graphs(manager: CudaGraphManager, query_len: int) -> None:
    """Puts a copy for queries of up to `query_len` before each ragged graph, as vLLM takes the first that fits."""

    def with_short(desc: Any) -> list[Any]:
        if (desc.max_query_len or 0) <= query_len or desc.num_tokens > desc.num_reqs * query_len:
            return [desc]
        short = dataclasses.replace(desc, max_query_len=query_len)
        return [short, desc] if desc.num_tokens > query_len else [short]

    for table in (manager._candidates, manager._capture_descs):
        for key, descs in table.items():
            table[key] = [each for desc in descs for each in with_short(desc)]


def _at_level(table: _Table, level: Level, undrafted_len: int) -> _Table:
    """Returns a copy of the table with only the graphs that `level` uses."""

    def last_level(desc: BatchExecutionDescriptor) -> Level:
        if desc.cg_mode == CUDAGraphMode.PIECEWISE:
            return Level.PIECEWISE
        return Level.UNDRAFTED if desc.uniform_token_count == undrafted_len else Level.ALL

    kept = {key: [each for each in descs if level <= last_level(each)] for key, descs in table.items()}
    return {key: descs for key, descs in kept.items() if descs}


def _coarse_sizes(compilation: Any) -> list[int]:
    """Returns graph sizes in tokens: powers of two up to `FREE_TOKENS`, then sizes that pad by at most a quarter."""
    sizes = varlen_decode_cudagraph_capture_grid(decode_cudagraph_capture_max_tokens(compilation))
    return [size for size in sizes if size > FREE_TOKENS or size.bit_count() == 1 or size == sizes[-1]]


def _request_counts(sizes: Iterable[int], query_len: int, max_requests: int) -> list[int]:
    """Returns how many queries of `query_len` tokens reach each size, and also `max_requests`."""
    return sorted({max_requests, *(cdiv(size, query_len) for size in sizes)})


def _cover_short_drafts(compilation: Any, max_requests: int) -> None:
    """Raises the request counts that vLLM chose for drafts of the whole width, as more short ones fit its buffers."""
    max_tokens = decode_cudagraph_capture_max_tokens(compilation)
    compilation.max_decode_cudagraph_capture_tokens = max_tokens
    most_requests = min(max_requests, max_tokens)
    if compilation.max_decode_cudagraph_capture_requests < most_requests:
        counts = {size for size in compilation.cudagraph_capture_sizes if size < most_requests}
        compilation.decode_cudagraph_capture_request_sizes = sorted({1, most_requests, *counts})
        compilation.max_decode_cudagraph_capture_requests = most_requests


def _decodes_ragged(builder: Any) -> bool:
    support = getattr(builder, "query_len_support", None)
    return getattr(support, "name", "") == "VARLEN"
