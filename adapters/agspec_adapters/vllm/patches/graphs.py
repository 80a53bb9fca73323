"""Keeps full CUDA graphs for decode steps whose drafts differ in length, and for those without drafts.

Left alone, vLLM captures them only for steps in which every request has a draft of the whole width.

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
from typing import Any

from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.config.compilation import decode_cudagraph_capture_max_tokens, varlen_decode_cudagraph_capture_grid
from vllm.distributed.parallel_state import get_world_group
from vllm.logger import init_logger
from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator

from agspec_adapters.vllm.draft_limits import MAX_STEP_TOKENS, DraftLimits
from agspec_adapters.vllm.protocols import BatchExecutionDescriptor, SchedulerOutput
from agspec_adapters.vllm.setup import drafter, graph_plan
from agspec_adapters.vllm.setup.graph_plan import Plan

logger = init_logger("vllm.agspec")

FREE_TOKENS = 64  # Padding a step up to here costs a GPU next to nothing, so few graphs will do.


class Level(enum.IntEnum):
    """Which graphs are used, the most first."""

    ALL = 0
    UNDRAFTED = 1
    """Of the full ones, only those for steps without drafts."""
    PIECEWISE = 2
    NONE = 3


class Graphs:
    """Steps in each time that the runner sets up its attention, which is when it decides what to capture."""

    def __init__(self, runner: Any, level: Level, short_width: int | None = None) -> None:
        """`short_width`: steps with no longer draft than this have faster kernels, and so graphs of their own."""
        self.level, self._short_width = level, short_width
        self.capture_error = ""
        self.last_mode = CUDAGraphMode.NONE
        """In which the last step ran."""
        self._runner = runner
        self._planned = Plan("none", "")
        self._depth = drafter.depth_of(runner.speculative_config)
        width = runner.num_speculative_steps
        self._uniform_lens = sorted({self._depth, width, *(2**power - 1 for power in range(width.bit_length()))})
        self._user_chose_ragged = runner.speculative_config.enable_adaptive_verification
        self._tables: dict[Any, tuple[int, dict[Any, Any], dict[Any, Any]]] = {}
        self._initialize, runner.initialize_kv_cache = runner.initialize_kv_cache, self._initialize_for_drafts
        self._capture, runner.capture_model = runner.capture_model, self._capture_or_step_down
        self._prepare, runner.prepare_inputs = runner.prepare_inputs, self._prepare_for_graph

    @property
    def plan(self) -> Plan:
        if self.level == Level.ALL:
            return self._planned
        mode = CUDAGraphMode.NONE if self.level == Level.NONE else self._runner.cudagraph_manager.cudagraph_mode
        return graph_plan.without_full_graphs(mode, "stepped down")

    @property
    def needs_exact_counts(self) -> bool:
        """Of each request's context, on the host. A back end that runs drafts as it does prompts reads them there."""
        return self._planned.kind != "ragged" and any(
            builder.reorder_batch_threshold is not None and not _decodes_ragged(builder) for builder in self._builders()
        )

    @property
    def longest_decoded_draft(self) -> int:
        """An MLA back end runs a request with a longer one as a prompt, which expands its whole context."""
        builders = [each for each in self._builders() if hasattr(each, "query_len_support")]
        return min((each.reorder_batch_threshold - 1 for each in builders), default=sys.maxsize)

    def limits(self, width: int) -> DraftLimits:
        runner = self._runner
        # Such a back end runs ragged drafts as prompts, which expands the whole context.
        pads_always = runner.model_config.use_mla and self.needs_exact_counts
        pads = pads_always or (runner.scheduler_config.async_scheduling and self.plan.kind == "uniform")
        largest = decode_cudagraph_capture_max_tokens(runner.compilation_config)
        lens = tuple(length for length in self._uniform_lens if pads and length <= width)
        return DraftLimits(width, largest or sys.maxsize, lens, pads_always)

    def captured(self) -> list[Any]:
        """The descriptors of the model's graphs that are in use."""
        manager = self._runner.cudagraph_manager
        return list({each for table in (manager._candidates, manager._decode_descs) for each in _flat(table)})

    def draft_sizes(self) -> list[int]:
        """The token counts to which a step with drafts is padded."""
        descs = [each for each in self.captured() if each.uniform_token_count != 1]
        full = [each for each in descs if each.cg_mode == CUDAGraphMode.FULL]
        return sorted({each.num_tokens for each in full or descs})

    def use(self, level: Level) -> None:
        """A lower level needs no new capture, and nor does a way back to the level that was captured."""
        self.level = level
        for manager, (undrafted_len, *tables) in self._tables.items():
            manager._candidates, manager._decode_descs = (_kept(table, level, undrafted_len) for table in tables)
        for manager in self._drafter_managers():
            manager._graphs_captured = bool(manager.graphs or manager in self._tables) and level < Level.NONE

    def drop_drafters(self) -> None:
        for manager in self._drafter_managers():
            manager._graphs_captured = False

    def _drafter_managers(self) -> list[Any]:
        return [each for each in vars(self._runner.speculator).values() if isinstance(each, CudaGraphManager)]

    def _builders(self) -> list[Any]:
        return [group.get_metadata_builder(0) for groups in self._runner.attn_groups for group in groups]

    def _initialize_for_drafts(self, *args: Any, **kwargs: Any) -> None:
        runner, compilation = self._runner, self._runner.compilation_config
        with set_current_vllm_config(runner.vllm_config):
            plan = graph_plan.choose(runner, self._user_chose_ragged)
        if compilation.cudagraph_mode.has_full_cudagraphs() and compilation.decode_cudagraph_capture_request_sizes:
            _cover_short_drafts(compilation, runner.max_num_reqs)
        # A model drafter keeps its own graphs. One with a model of its own reads one token more than the verifier.
        most_tokens = max(MAX_STEP_TOKENS, runner.max_num_reqs * (2 + self._depth) if self._depth else 0)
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
        self._planned, self._tables = plan, {}
        self._list(runner.cudagraph_manager, 1)
        # A model drafter's first pass reads the whole verified draft, in the layout of the verifier's graph.
        is_modular = isinstance(runner.speculator, MultiModuleMTPSpeculator)
        name = "cudagraph_manager" if is_modular else "prefill_cudagraph_manager"
        if manager := getattr(runner.speculator, name, None):
            self._list(manager, manager.decode_query_len - self._depth)

    def _list(self, manager: Any, undrafted_len: int) -> None:
        """`undrafted_len`: the length of this manager's queries in a step without drafts."""
        if manager.cudagraph_mode.has_full_cudagraphs():
            usual_counts = manager.compilation_config.decode_cudagraph_capture_request_sizes or []
            # Steps that the engine would run without AgSpec are padded no more than they would be there.
            counts = {undrafted_len: usual_counts}
            for length in self._uniform_lens[1:] if self._planned.kind == "uniform" else ():
                query_len = undrafted_len + length
                sizes = usual_counts if length == self._depth else _coarse_sizes(manager.compilation_config)
                counts[query_len] = _request_counts(sizes, query_len, manager.max_num_reqs)
            manager.decode_query_len = undrafted_len + self._runner.num_speculative_steps
            _list_anew(manager, self._planned.kind == "ragged", counts)
            if self._short_width:
                _list_short_twins(manager, undrafted_len + self._short_width)
        self._tables[manager] = undrafted_len, manager._candidates, manager._decode_descs

    def _capture_or_step_down(self, *args: Any, **kwargs: Any) -> Any:
        while True:
            self.use(self.level)
            for manager, (undrafted_len, *_) in self._tables.items():
                manager._capture_descs = _kept(manager._capture_descs, self.level, undrafted_len)
            for manager in [self._runner.cudagraph_manager, *self._drafter_managers()]:
                manager._graphs_captured = False
            try:
                return self._capture(*args, **kwargs)
            except Exception as error:
                # Other ranks may be waiting in a collective, so only a restart can bring them together again.
                if self.level >= Level.PIECEWISE or get_world_group().world_size > 1:
                    raise
                logger.exception("AgSpec: a capture failed, and is tried again with simpler graphs")
                self.level, self.capture_error = Level(self.level + 1), f"{type(error).__name__}: {error}"
            for manager in [self._runner.cudagraph_manager, *self._drafter_managers()]:
                manager.release_graphs()

    def _prepare_for_graph(
        self, step: SchedulerOutput, states: Any, desc: BatchExecutionDescriptor, *args: Any, **kwargs: Any
    ) -> Any:
        """FlashAttention 3 plans for the longest query, and the plan must suit the kernel that was captured."""
        batch, self.last_mode = self._prepare(step, states, desc, *args, **kwargs), desc.cg_mode
        if desc.cg_mode == CUDAGraphMode.FULL:
            batch.max_query_len = longest_query(desc)
        return batch


def longest_query(desc: BatchExecutionDescriptor) -> int:
    """For which a full graph was captured."""
    return int(desc.max_query_len or desc.uniform_token_count or desc.num_tokens)


def _build_for_any_query_len(builder: Any, metadata: Any) -> Any:
    """vLLM's own method for Mamba 2 and short convolutions asserts that every draft has the whole width."""
    return builder.build(0, metadata, num_accepted_tokens=metadata.query_start_loc.diff())


def _list_anew(manager: Any, is_ragged: bool, request_counts: Mapping[int, list[int]]) -> None:
    """Has a CudaGraphManager list its graphs, with uniform ones for these counts by query length."""
    manager._candidates, manager._decode_descs, manager._capture_descs = {}, {}, {}
    manager.decode_max_reqs, manager.varlen_decode = {}, is_ragged
    manager._init_candidates()
    # vLLM lists either ragged or uniform graphs, with one list of counts. Its dispatch prefers a uniform one.
    mode, full = manager.cudagraph_mode, manager._capture_descs.pop(CUDAGraphMode.FULL, [])
    manager.cudagraph_mode, manager.varlen_decode = CUDAGraphMode.FULL_DECODE_ONLY, False
    for query_len, counts in request_counts.items():
        manager.decode_max_reqs, manager.decode_request_sizes = {query_len: manager.max_num_reqs}, counts
        manager._init_candidates()
        full += manager._capture_descs.pop(CUDAGraphMode.FULL, [])
    manager.cudagraph_mode = mode
    manager._capture_descs[CUDAGraphMode.FULL] = sorted(full, key=lambda desc: -desc.num_tokens)


def _list_short_twins(manager: Any, query_len: int) -> None:
    """Each goes before its ragged graph, as vLLM takes the first that fits."""

    def with_twin(desc: Any) -> list[Any]:
        if (desc.max_query_len or 0) <= query_len or desc.num_tokens > desc.num_reqs * query_len:
            return [desc]
        twin = dataclasses.replace(desc, max_query_len=query_len)
        return [twin, desc] if desc.num_tokens > query_len else [twin]

    for table in (manager._candidates, manager._capture_descs):
        table.update({key: [each for desc in descs for each in with_twin(desc)] for key, descs in table.items()})


def _kept(table: Mapping[Any, list[Any]], level: Level, undrafted_len: int) -> dict[Any, list[Any]]:
    def last_level(desc: BatchExecutionDescriptor) -> Level:
        if desc.cg_mode == CUDAGraphMode.PIECEWISE:
            return Level.PIECEWISE
        return Level.UNDRAFTED if desc.uniform_token_count == undrafted_len else Level.ALL

    return {
        key: kept for key, descs in table.items() if (kept := [each for each in descs if level <= last_level(each)])
    }


def _flat(table: Mapping[Any, list[Any]]) -> Iterable[Any]:
    return (desc for descs in table.values() for desc in descs)


def _coarse_sizes(compilation: Any) -> list[int]:
    """Above `FREE_TOKENS`, a step is padded by at most a quarter."""
    sizes = varlen_decode_cudagraph_capture_grid(decode_cudagraph_capture_max_tokens(compilation))
    return [size for size in sizes if size > FREE_TOKENS or size.bit_count() == 1 or size == sizes[-1]]


def _request_counts(sizes: Iterable[int], query_len: int, most: int) -> list[int]:
    return sorted({most, *(-(-size // query_len) for size in sizes)})


def _cover_short_drafts(compilation: Any, max_requests: int) -> None:
    """vLLM chose its request counts for drafts of the whole width. Shorter ones fit more into the same buffers."""
    compilation.max_decode_cudagraph_capture_tokens = max_tokens = decode_cudagraph_capture_max_tokens(compilation)
    if compilation.max_decode_cudagraph_capture_requests < (most := min(max_requests, max_tokens)):
        counts = {size for size in compilation.cudagraph_capture_sizes if size < most}
        compilation.decode_cudagraph_capture_request_sizes = sorted({1, most, *counts})
        compilation.max_decode_cudagraph_capture_requests = most


def _decodes_ragged(builder: Any) -> bool:
    return getattr(getattr(builder, "query_len_support", None), "name", "") == "VARLEN"
