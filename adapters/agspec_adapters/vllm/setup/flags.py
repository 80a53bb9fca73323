"""vLLM's flags refer to AgSpec by these names."""

from typing import Any

from agspec_adapters.vllm.versions import has_v2_runner

METHOD = "agspec"
SCHEDULER = "agspec_adapters.vllm.scheduler.Scheduler"
PROPOSER = "agspec_adapters.vllm.v1.Proposer"
MIDDLEWARE = "agspec_adapters.vllm.middleware.Middleware"
WORKER = "agspec_adapters.vllm.v2.Worker"
REASONS_KEY = "agspec_reasons"
"""This key of `additional_config` says why AgSpec chose the scheduling mode and `num_speculative_tokens`."""


def speculative_config(version: str, width: int) -> dict[str, Any]:
    method = {"method": METHOD} if has_v2_runner(version) else {"method": "custom_class", "model": PROPOSER}
    return method | {"num_speculative_tokens": width}


def is_ours(speculation: Any) -> bool:
    """Returns whether `speculation`, a SpeculativeConfig or None, selects AgSpec."""
    # vLLM moves the name of a registered method to a field of its own.
    return getattr(speculation, "custom_method", None) == METHOD or getattr(speculation, "model", None) == PROPOSER
