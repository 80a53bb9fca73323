"""Estimates, from a VllmConfig alone, one device's cache and what a draft width takes from it."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.draft_limits import MAX_STEP_TOKENS
from agspec_adapters.vllm.setup import recurrent, sparse

_RUNNING_REQUESTS = 32
_STEPS_IN_FLIGHT = 2
_USUAL_DEVICE_BYTES = 80 << 30  # For a driver process that has no GPU of its own.
_WORKING_FRACTION = 0.1  # Of vLLM's memory: activations and graphs.
_UNKNOWN_WEIGHTS_FRACTION = 0.6
_HOPPER_AND_BLACKWELL = (9, 10)  # Every other GPU gets Triton MLA.
_MOST_MULTIPROCESSORS = 188
_VERIFIER_CHUNK_BYTES = 1 << 30  # Of its copy of the logits in float32.


def cache_bytes(config: Any) -> float:
    from vllm.platforms import current_platform

    cache = config.cache_config
    if cache.kv_cache_memory_bytes:
        return float(cache.kv_cache_memory_bytes)
    device = _USUAL_DEVICE_BYTES
    with contextlib.suppress(Exception):
        device = current_platform.get_device_total_memory()
    fraction = getattr(cache, "resolved_gpu_memory_utilization", None) or cache.gpu_memory_utilization
    budget: float = device * fraction
    weights: float = _weights_bytes(config.model_config) / config.parallel_config.tensor_parallel_size
    # Weights that seem not to fit are spread over experts' devices, or quantised as they load.
    if not 0 < weights < budget * (1 - _WORKING_FRACTION):
        weights = budget * _UNKNOWN_WEIGHTS_FRACTION
    return budget * (1 - _WORKING_FRACTION) - weights


def width_costs(config: Any, widths: Sequence[int]) -> dict[int, float]:
    """In bytes, with 32 requests running. `config` must speculate, and is of no use afterwards."""
    model, parallel, max_num_seqs = config.model_config, config.parallel_config, config.scheduler_config.max_num_seqs
    heads = model.get_num_kv_heads(parallel) * (1 if model.use_mla else 2)
    layers = model.get_num_layers_by_block_type(parallel, "attention")
    position = _STEPS_IN_FLIGHT * layers * heads * model.get_head_size() * model.dtype.itemsize
    # vLLM allocates them for every request slot, used or not.
    grammar_masks = (
        max_num_seqs * model.get_vocab_size() / 8 * versions.has_masks_on_device(versions.installed_version())
    )
    recurrent_layers, plain_state = model.get_num_layers(parallel) - layers, _state_bytes(config, 0)
    workspace = _triton_mla_bytes(config) + sparse.indexer_bytes(model) + recurrent_layers * _kimi_record_bytes(config)
    for_slots = grammar_masks + max_num_seqs * workspace
    return {
        # Few drafts a request fill the largest step. What they take, no narrower width gives back.
        width: _logits_bytes(config, width)
        - _logits_bytes(config, widths[0])
        + width * for_slots
        + min(max_num_seqs, _RUNNING_REQUESTS)
        * (width * position + recurrent_layers * (_state_bytes(config, width) - plain_state))
        for width in widths
    }


def _logits_bytes(config: Any, width: int) -> int:
    """Of the drafted tokens of the largest step, for which vLLM keeps memory free. Drafts end at the largest graph."""
    from vllm.platforms import current_platform

    if current_platform.is_cpu() and not versions.has_v2_runner(versions.installed_version()):
        return 0  # It reserves nothing, and takes them from the host's memory.
    model, scheduling = config.model_config, config.scheduler_config
    largest_graph = min(config.compilation_config.max_cudagraph_capture_size or 0, MAX_STEP_TOKENS)
    most = largest_graph or scheduling.max_num_batched_tokens
    entries = min(most, scheduling.max_num_seqs * width) * model.get_vocab_size()
    return int(entries * model.dtype.itemsize + min(entries * 4, _VERIFIER_CHUNK_BYTES))


def _state_bytes(config: Any, width: int) -> int:
    """Of one request in one recurrent layer."""
    from vllm.model_executor.models import ModelRegistry

    model = config.model_config
    if not (model.is_hybrid or model.is_attention_free):
        return 0
    config.speculative_config.num_speculative_tokens = width
    model_class, _ = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)
    shapes = model_class.get_mamba_state_shape_from_config(config)
    dtypes = model_class.get_mamba_state_dtype_from_config(config)
    state: int = sum(math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=False))
    return state * (1 + width) if recurrent.saves_each_token(config) else state


def _triton_mla_bytes(config: Any) -> int:
    """Its workspace for one token of a step. Asking vLLM for the back end would start CUDA in this process."""
    from vllm.platforms import current_platform

    model, parallel, chosen = config.model_config, config.parallel_config, config.attention_config.backend
    if not model.use_mla:
        return 0
    capability = current_platform.is_cuda() and current_platform.get_device_capability()
    if not (chosen.name == "TRITON_MLA" if chosen else capability and capability.major not in _HOPPER_AND_BLACKWELL):
        return 0
    splits = min(1 << (max(model.max_model_len // 512, 1) - 1).bit_length(), 2 * _MOST_MULTIPROCESSORS)
    heads = model.get_num_attention_heads(parallel) * parallel.decode_context_parallel_size
    return int(heads * splits * (getattr(model.hf_text_config, "kv_lora_rank", 512) + 1) * 4)


def _kimi_record_bytes(config: Any) -> int:
    """What Kimi K3 keeps of one token in one layer until its commit: a correction in float32, a key and a gate."""
    if not (getattr(config.cache_config, "use_kda_recoverssm", False) and recurrent.replayssm_width(config)):
        return 0
    layer = config.model_config.hf_text_config.linear_attn_config
    channels = layer["num_heads"] * layer["head_dim"] // config.parallel_config.tensor_parallel_size
    return int(channels * (4 + 2 * config.model_config.dtype.itemsize))


def _weights_bytes(model: Any) -> int:
    """Zero if the checkpoint does not say."""
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    with contextlib.suppress(Exception):
        tensors = get_safetensors_params_metadata(model.model, revision=model.revision).values()
        return sum(each["data_offsets"][1] - each["data_offsets"][0] for each in tensors)
    return 0
