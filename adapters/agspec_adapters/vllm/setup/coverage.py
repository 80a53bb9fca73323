"""Lists the layers that AgSpec's tests run. Any other gets drafts only once the start-up self-check has run it."""

from typing import Any

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.crash_notes import UNCHECKED, noted, start_again_if_possible
from agspec_adapters.vllm.settings import plugin_settings

# Each layer class maps to its tested attention back ends. Tests on a CPU replace a GPU's back ends with fakes that
# assert their contracts.
_TESTED_ON_V1 = {"Attention": {"CPU_ATTN", "FLASH_ATTN"}}
_TESTED_ON_V2 = _TESTED_ON_V1 | {
    "MLAAttention": {"CPU_MLA", "FLASH_ATTN_MLA", "FLASHMLA"},
    "QwenGatedDeltaNetAttention": {"GDN_ATTN"},
    "MambaMixer2": {"MAMBA2_ATTN"},
    "ShortConv": {"SHORT_CONV_ATTN"},
}


def reason_not_to_draft(config: Any, why_unchecked: str) -> str:
    """Returns why a loaded model that the self-check has not vouched for gets no drafts, or "" if it may have them.

    Under `agspec serve` a reason is raised instead, so that vLLM starts again with the user's own arguments.
    """
    settings = plugin_settings()
    untested = _untested_layers(config)
    if settings.allow_unchecked or not untested:
        return ""
    reason = (
        f"{UNCHECKED} ({untested}): AgSpec's tests do not run them, and {why_unchecked}. "
        "AGSPEC_ALLOW_UNCHECKED=1 drafts anyway, and `agspec verify` then checks the server"
    )
    if settings.step_down != "retrieval":  # Otherwise this engine was already started without AgSpec's drafts.
        with noted("checking the model's layers"):
            start_again_if_possible(reason)
    return reason


def _untested_layers(config: Any) -> str:
    """Returns the untested layers as text. An encoder's do not count, because no draft passes through them."""
    from vllm.config import get_layers_from_vllm_config
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    tested = _TESTED_ON_V2 if versions.has_v2_runner(versions.installed_version()) else _TESTED_ON_V1
    layers = get_layers_from_vllm_config(config, AttentionLayerBase).values()
    kinds = {
        (type(layer).__name__, layer.get_attn_backend().get_name())
        for layer in layers
        if not getattr(layer, "attn_type", "").startswith("encoder")
    }
    return ", ".join(f"{kind} on {backend}" for kind, backend in sorted(kinds) if backend not in tested.get(kind, ()))
