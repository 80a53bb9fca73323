"""The vLLM plugin. docs/vllm.md has the flags that name its classes."""

from agspec_adapters.vllm.releases import METHOD


def register() -> None:
    """vLLM's entry point. It runs in every vLLM process, with or without AgSpec's flags."""
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:
        return  # Before 0.34, `custom_class` needs no registration.
    register_speculative_method(METHOD, "agspec_adapters.vllm.v2_config.Config")
