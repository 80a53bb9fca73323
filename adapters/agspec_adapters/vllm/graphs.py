"""Keeps full CUDA graphs for decode steps whose drafts differ in length.

Left alone, vLLM captures them only for steps in which every request has a draft of the whole width.
"""

import importlib.util
from dataclasses import dataclass
from typing import Any, Literal

from vllm.config import CUDAGraphMode, get_layers_from_vllm_config, set_current_vllm_config
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator

from agspec_adapters.vllm import drafter
from agspec_proto.v1.engine_pb2 import EngineSetup


@dataclass(frozen=True)
class Plan:
    kind: Literal["ragged", "uniform", "piecewise", "none"]
    reason: str
    uniform_lens: tuple[int, ...] = ()


class Graphs:
    """Steps in each time that the runner sets up its attention, which is when it decides what to capture."""

    def __init__(self, runner: Any) -> None:
        self.plan = Plan("none", "")
        self._runner = runner
        self._initialize = runner.initialize_kv_cache
        self._user_chose_ragged = runner.speculative_config.enable_adaptive_verification
        runner.initialize_kv_cache = self._initialize_for_drafts

    def describe(self) -> EngineSetup:
        sizes = (
            {each.num_tokens for each in self._runner.cudagraph_manager.graphs} if self.plan.kind == "ragged" else ()
        )
        return EngineSetup(graphs=self.plan.kind, graphs_reason=self.plan.reason, graph_sizes=sorted(sizes))

    def _initialize_for_drafts(self, *args: Any, **kwargs: Any) -> None:
        runner, compilation = self._runner, self._runner.compilation_config
        with set_current_vllm_config(runner.vllm_config):
            plan = self._choose()
        if compilation.cudagraph_mode.has_full_cudagraphs() and compilation.decode_cudagraph_capture_request_sizes:
            _cover_short_drafts(compilation, runner.max_num_reqs)
        self._initialize(*args, **kwargs)
        mode = runner.cudagraph_manager.cudagraph_mode
        if plan.kind in ("ragged", "uniform") and not mode.has_full_cudagraphs():
            plan = _without_full_graphs(runner, mode, "the attention back end has no full graphs for drafts")
        elif mode.has_full_cudagraphs() and mode.separate_routine():
            lens = plan.uniform_lens or (runner.num_speculative_steps,)
            _reshape(runner.cudagraph_manager, plan, [1 + length for length in lens])
            # A model drafter's first pass reads the whole verified draft, in the layout of the verifier's graph.
            is_modular = isinstance(runner.speculator, MultiModuleMTPSpeculator)
            if manager := getattr(
                runner.speculator, "cudagraph_manager" if is_modular else "prefill_cudagraph_manager", None
            ):
                beyond_draft = manager.decode_query_len - drafter.depth_of(runner.speculative_config)
                _reshape(manager, plan, [beyond_draft + length for length in lens])
        self.plan = plan

    def _choose(self) -> Plan:
        runner, compilation = self._runner, self._runner.compilation_config
        if not compilation.cudagraph_mode.has_full_cudagraphs():
            return _without_full_graphs(runner, compilation.cudagraph_mode, "vLLM's flags or platform allow no more")
        # Back ends read this flag to learn that steps will be ragged. The rest of that feature stays off, as the
        # lengths are known before the step: the runner takes its cue from the speculator.
        runner.speculative_config.enable_adaptive_verification = True
        try:
            replays_prompts, obstacle = _support(runner)
        except Exception as error:  # vLLM has many back ends, and every one of them takes uniform drafts.
            replays_prompts, obstacle = False, f"the attention back end did not say what it replays: {error!r}"
        if replays_prompts and runner.lora_config and compilation.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE:
            compilation.cudagraph_mode = CUDAGraphMode.FULL
        if replays_prompts and compilation.cudagraph_mode == CUDAGraphMode.FULL:
            runner.speculative_config.enable_adaptive_verification = False
            return Plan("ragged", "the attention back end replays any step")
        if runner.lora_config or runner.parallel_config.use_ubatching:
            obstacle = obstacle or "vLLM has no ragged decode graphs with LoRA or microbatching"
        if isinstance(runner.speculator, MultiModuleMTPSpeculator):
            obstacle = obstacle or "a drafter with several MTP modules replays only drafts of one length"
        if _has_own_decode_kernels(runner.model) and not self._user_chose_ragged:
            obstacle = obstacle or "this model's kernels take ragged steps only with enable_adaptive_verification"
        if not obstacle:
            return Plan("ragged", "the attention back end replays drafts of any lengths")
        runner.speculative_config.enable_adaptive_verification = False
        return Plan("uniform", obstacle, _uniform_lens(runner))


def _reshape(manager: Any, plan: Plan, query_lens: list[int]) -> None:
    """Has a CudaGraphManager list its graphs anew. None may have been captured yet."""
    manager.decode_max_reqs = dict.fromkeys(query_lens, manager.max_num_reqs)
    manager.decode_query_len = max(manager.decode_max_reqs)
    manager.varlen_decode = plan.kind == "ragged"
    for table in (manager._candidates, manager._decode_descs, manager._capture_descs):
        table.clear()
    manager._init_candidates()


def _support(runner: Any) -> tuple[bool, str]:
    """Whether every back end replays any step, and why one cannot replay even ragged decode steps, if so."""
    config = runner.vllm_config
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)
    support, name = runner.model_state.get_additional_cg_support()
    if support != AttentionCGSupport.ALWAYS:
        return False, f"{name} replays only drafts of one length"
    replays_prompts = True
    for layer, cache in runner.get_kv_cache_layer_configs().items():
        backend = layers[layer].get_attn_backend()
        builder = backend.get_builder_cls()
        if builder.get_cudagraph_support(config, cache.spec) == AttentionCGSupport.ALWAYS:
            continue
        replays_prompts = False
        longest = builder.get_varlen_cudagraph_max_query_len(config, cache.spec) or 0
        if longest < runner.decode_query_len or not backend.supports_device_cpu_query_lens_mismatch():
            return False, f"{backend.__name__} replays only drafts of one length"
    return replays_prompts, ""


def _has_own_decode_kernels(model: Any) -> bool:
    """Such a model settles, as it is built, whether steps may be ragged."""
    package = type(model).__module__.rpartition(".")[0]
    return package.startswith("vllm.models.") and bool(importlib.util.find_spec(f"{package}.specialized_decode"))


def _cover_short_drafts(compilation: Any, max_requests: int) -> None:
    """vLLM chose its request counts for drafts of the whole width. Shorter ones fit more into the same buffers."""
    compilation.max_decode_cudagraph_capture_tokens = max_tokens = decode_cudagraph_capture_max_tokens(compilation)
    compilation.max_decode_cudagraph_capture_requests = most = min(max_requests, max_tokens)
    counts = {size for size in compilation.cudagraph_capture_sizes if size < most}
    compilation.decode_cudagraph_capture_request_sizes = sorted({1, most, *counts})


def _without_full_graphs(runner: Any, mode: Any, reason: str) -> Plan:
    # MLA back ends run ragged drafts as prompts, which expands the whole context.
    lens = _uniform_lens(runner) if runner.model_config.use_mla else ()
    return Plan("none" if mode == CUDAGraphMode.NONE else "piecewise", reason, lens)


def _uniform_lens(runner: Any) -> tuple[int, ...]:
    width, depth = runner.num_speculative_steps, drafter.depth_of(runner.speculative_config)
    return tuple(sorted({depth, width, *(2**power - 1 for power in range(width.bit_length()))}))
