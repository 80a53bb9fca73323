"""Says whether a hybrid model needs a recurrent state for each drafted token, which limits the width (longest draft).

vLLM's ReplaySSM avoids that, as does AgSpec's single state, which replays the accepted tokens after sampling.
"""

from typing import Any

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.settings import plugin_settings

FUSED_WIDTH = 15  # vLLM's fused GDN kernel takes at most this many drafted tokens.
SINGLE_STATE_WIDTH = 29  # With three older inputs, this width fills the conv kernel's tile of 32.
KIMI_FAST_WIDTH = 7  # Beyond this width, Kimi uses a kernel that computes the whole width for every request.


def runs_gpu_kernels(config: Any) -> bool:
    """Returns whether the platform is CUDA. Other platforms have recurrent kernels of their own."""
    from vllm.platforms import current_platform

    return bool(current_platform.is_cuda())


def is_gdn(config: Any) -> bool:
    return bool(config.model_config.is_hybrid and hasattr(config.model_config.hf_text_config, "linear_num_value_heads"))


def uses_replayssm(config: Any) -> bool:
    return bool(config.model_config.is_hybrid and getattr(config.cache_config, "use_replayssm", False))


def shares_states(config: Any) -> bool:
    """Returns whether other engines get this one's recurrent states, as when prefill and decode are apart. A state's
    layout depends on the width.
    """
    connector = config.kv_transfer_config
    is_shared = connector and connector.kv_connector and "Offload" not in connector.kv_connector
    return bool(is_shared and (config.model_config.is_hybrid or config.model_config.is_attention_free))


def uses_single_state(config: Any) -> bool:
    """Returns whether the worker will keep a single GDN state for each request, if the check at start-up passes."""
    settings = plugin_settings()
    return (
        settings.single_state
        and settings.step_down in (None, "graphs")
        and versions.has_single_state(versions.installed_version())
        and is_gdn(config)
        and runs_gpu_kernels(config)
        and not (uses_replayssm(config) or shares_states(config))
        # Replaying the accepted tokens needs one batch a step, and weights that stay where they are.
        and not (config.parallel_config.use_ubatching or config.offload_config.prefetch.offload_group_size)
    )


def saves_each_token(config: Any) -> bool:
    """Returns whether a request has a whole recurrent state for each token that it may draft."""
    model = config.model_config
    replays = uses_single_state(config) or (uses_replayssm(config) and replayssm_width(config))
    return bool(model.is_hybrid or model.is_attention_free) and not replays


def replayssm_width(config: Any) -> int:
    """Returns the most drafted tokens that ReplaySSM verifies well. `config` needs a speculative_config. vLLM finds
    some of these limits only as it builds the layers.
    """
    if getattr(config.cache_config, "use_kda_recoverssm", False):
        # vLLM takes the flag for Kimi Linear too, whose layers ignore it.
        return 0 if config.model_config.architecture == "KimiLinearForCausalLM" else KIMI_FAST_WIDTH
    most: int = config.cache_config.replayssm_buffer_len - 1
    return min(most, versions.gdn_replay_width(versions.installed_version())) if is_gdn(config) else most


def gdn_refuses_replayssm(config: Any) -> bool:
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    beta_scale = 2 if getattr(config.model_config.hf_text_config, "linear_allow_neg_eigval", False) else 1
    return bool(QwenGatedDeltaNetAttention._replayssm_unsupported_reason(config, beta_scale))
