"""Estimates, from a VllmConfig alone, one device's KV cache and what a width (longest draft) takes from it."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.draft_limits import MAX_STEP_TOKENS
from agspec_adapters.vllm.setup import recurrent, sparse

_RUNNING_REQUESTS = 32
_STEPS_IN_FLIGHT = 2  # With async scheduling, this many steps hold KV slots for drafts at once.
_USUAL_DEVICE_BYTES = 80 << 30  # A driver process that has no GPU of its own assumes this size.
_WORKING_FRACTION = 0.1  # Activations and graphs take this fraction of vLLM's memory.
_UNKNOWN_WEIGHTS_FRACTION = 0.6  # Weights of unknown size are assumed to take this fraction of vLLM's memory.
_HOPPER_AND_BLACKWELL = (9, 10)  # A GPU of any other major compute capability gets Triton MLA.
_MOST_MULTIPROCESSORS = 188
_VERIFIER_CHUNK_BYTES = 1 << 30  # The verifier's float32 copy of the logits is at most this large.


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
    """Returns each width's bytes with 32 requests running. `config` needs a speculative_config, which is altered."""
    model = config.model_config
    parallel = config.parallel_config
    max_num_seqs = config.scheduler_config.max_num_seqs
    heads = model.get_num_kv_heads(parallel) * (1 if model.use_mla else 2)
    layers = model.get_num_layers_by_block_type(parallel, "attention")
    position = _STEPS_IN_FLIGHT * layers * heads * model.get_head_size() * model.dtype.itemsize
    grammar_masks = 0.0
    if versions.has_masks_on_device(versions.installed_version()):
        # vLLM allocates masks for every request slot, used or not.
        grammar_masks = max_num_seqs * model.get_vocab_size() / 8
    recurrent_layers = model.get_num_layers(parallel) - layers
    plain_state = _state_bytes(config, 0)
    workspace = _triton_mla_bytes(config) + sparse.indexer_bytes(model) + recurrent_layers * _kimi_record_bytes(config)
    for_slots = grammar_masks + max_num_seqs * workspace
    running = min(max_num_seqs, _RUNNING_REQUESTS)
    costs: dict[int, float] = {}
    for width in widths:
        # A few drafted tokens a request fill the largest step, so the narrowest width's logits cannot be saved.
        logits = _logits_bytes(config, width) - _logits_bytes(config, widths[0])
        states = recurrent_layers * (_state_bytes(config, width) - plain_state)
        costs[width] = logits + width * for_slots + running * (width * position + states)
    return costs


def _logits_bytes(config: Any, width: int) -> int:
    """Returns what vLLM keeps free for the logits of the largest step's drafts, which end at the largest graph."""
    from vllm.platforms import current_platform

    if current_platform.is_cpu() and not versions.has_v2_runner(versions.installed_version()):
        return 0  # The V1 runner on a CPU reserves nothing, and takes logits from the host's memory.
    model = config.model_config
    scheduling = config.scheduler_config
    largest_graph = min(config.compilation_config.max_cudagraph_capture_size or 0, MAX_STEP_TOKENS)
    most = largest_graph or scheduling.max_num_batched_tokens
    entries = min(most, scheduling.max_num_seqs * width) * model.get_vocab_size()
    return int(entries * model.dtype.itemsize + min(entries * 4, _VERIFIER_CHUNK_BYTES))


def _state_bytes(config: Any, width: int) -> int:
    """Returns the size of one request's state in one recurrent layer."""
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
    """Returns Triton MLA's workspace for one token. Asking vLLM for the back end would start CUDA in this process."""
    from vllm.platforms import current_platform

    model = config.model_config
    parallel = config.parallel_config
    chosen = config.attention_config.backend
    if not model.use_mla:
        return 0
    capability = current_platform.is_cuda() and current_platform.get_device_capability()
    if chosen:
        uses_triton = chosen.name == "TRITON_MLA"
    else:
        uses_triton = capability and capability.major not in _HOPPER_AND_BLACKWELL
    if not uses_triton:
        return 0
    splits = min(1 << (max(model.max_model_len // 512, 1) - 1).bit_length(), 2 * _MOST_MULTIPROCESSORS)
    heads = model.get_num_attention_heads(parallel) * parallel.decode_context_parallel_size
    return int(heads * splits * (getattr(model.hf_text_config, "kv_lora_rank", 512) + 1) * 4)


def _kimi_record_bytes(config: Any) -> int:
    """Returns what Kimi K3 keeps of a token in a layer until acceptance: a float32 correction, a key and a gate."""
    if not (getattr(config.cache_config, "use_kda_recoverssm", False) and recurrent.replayssm_width(config)):
        return 0
    layer = config.model_config.hf_text_config.linear_attn_config
    channels = layer["num_heads"] * layer["head_dim"] // config.parallel_config.tensor_parallel_size
    return int(channels * (4 + 2 * config.model_config.dtype.itemsize))


def _weights_bytes(model: Any) -> int:
    """Returns the size of the weights, or zero if the checkpoint does not say."""
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    with contextlib.suppress(Exception):
        tensors = get_safetensors_params_metadata(model.model, revision=model.revision).values()
        return sum(each["data_offsets"][1] - each["data_offsets"][0] for each in tensors)
    return 0
