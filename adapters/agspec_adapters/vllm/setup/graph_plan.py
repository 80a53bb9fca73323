"""Chooses which CUDA graphs steps with drafts get, from what the model and its attention back ends can replay."""

import importlib.util
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from vllm.config import CUDAGraphMode, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator


@dataclass(frozen=True)
class Plan:
    kind: Literal["ragged", "uniform", "piecewise", "none"]
    """Full graphs are `ragged` if one step's drafts may differ in length, and `uniform` if they must not."""
    reason: str


class _Support(NamedTuple):
    replays_prompts: bool
    """If true, every back end can replay any step from a full graph, even a step with prefill."""
    obstacle: str
    """This says why a back end cannot replay even ragged decode steps, and is empty if all can."""


def choose(runner: Any, user_chose_ragged: bool) -> Plan:
    """Returns the plan and sets vLLM's flags for it, so call this function before the runner sets up its attention."""
    compilation = runner.compilation_config
    speculation = runner.speculative_config
    if not compilation.cudagraph_mode.has_full_cudagraphs():
        return without_full_graphs(compilation.cudagraph_mode, "vLLM's flags or platform allow no more")
    # Back ends read this flag to learn that steps will be ragged. The rest of that feature stays off, as the
    # lengths are known before the step: the runner takes its cue from the speculator.
    speculation.enable_adaptive_verification = True
    try:
        replays_prompts, obstacle = _support(runner)
    except Exception as error:  # vLLM has many back ends, and every one of them takes uniform drafts.
        replays_prompts = False
        obstacle = f"the attention back end did not say what it replays: {error!r}"
    if replays_prompts and runner.lora_config and compilation.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE:
        compilation.cudagraph_mode = CUDAGraphMode.FULL
    if replays_prompts and compilation.cudagraph_mode == CUDAGraphMode.FULL:
        speculation.enable_adaptive_verification = False
        return Plan("ragged", "the attention back end replays any step")
    if runner.lora_config or runner.parallel_config.use_ubatching:
        obstacle = obstacle or "vLLM has no ragged decode graphs with LoRA or microbatching"
    if isinstance(runner.speculator, MultiModuleMTPSpeculator):
        obstacle = obstacle or "a drafter with several MTP modules replays only drafts of one length"
    if _has_own_decode_kernels(runner.model) and not user_chose_ragged:
        obstacle = obstacle or "this model's kernels take ragged steps only with enable_adaptive_verification"
    if not obstacle:
        return Plan("ragged", "the attention back end replays drafts of any lengths")
    speculation.enable_adaptive_verification = False
    return Plan("uniform", obstacle)


def without_full_graphs(mode: Any, reason: str) -> Plan:
    return Plan("piecewise" if mode.has_piecewise_cudagraphs() else "none", reason)


def why_vllm_dropped_full_graphs(runner: Any) -> str:
    reason = "the attention back end has no full graphs for drafts"
    if runner.model_config.is_mm_prefix_lm:
        return f"{reason} beside image tokens; if you send no images, add --language-model-only"
    return reason


def _support(runner: Any) -> _Support:
    config = runner.vllm_config
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)
    support, name = runner.model_state.get_additional_cg_support()
    if support != AttentionCGSupport.ALWAYS:
        return _Support(False, f"{name} replays only drafts of one length")
    replays_prompts = True
    for layer, cache in runner.get_kv_cache_layer_configs().items():
        backend = layers[layer].get_attn_backend()
        builder = backend.get_builder_cls()
        # A ragged graph is captured for the longest draft. With a graph for each length, step times choose among them.
        if backend.get_name().startswith("TRITON_ATTN") and config.scheduler_config.async_scheduling:
            return _Support(False, f"{backend.__name__} splits a long context only in graphs for short drafts")
        if builder.get_cudagraph_support(config, cache.spec) == AttentionCGSupport.ALWAYS:
            continue
        replays_prompts = False
        longest = builder.get_varlen_cudagraph_max_query_len(config, cache.spec) or 0
        if longest < runner.decode_query_len or not backend.supports_device_cpu_query_lens_mismatch():
            return _Support(False, f"{backend.__name__} replays only drafts of one length")
    return _Support(replays_prompts, "")


def _has_own_decode_kernels(model: Any) -> bool:
    """Returns whether the model has its own decode kernels, which take ragged steps only if built for them."""
    package = type(model).__module__.rpartition(".")[0]
    return package.startswith("vllm.models.") and bool(importlib.util.find_spec(f"{package}.specialized_decode"))
