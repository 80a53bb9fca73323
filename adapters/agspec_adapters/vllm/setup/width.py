"""Chooses the draft width: how many positions vLLM reserves for each request's draft."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.settings import UnsupportedSetupError
from agspec_adapters.vllm.setup import memory

MIN_WIDTH, MAX_WIDTH = 4, 64
MAX_HYBRID_WIDTH = 15
_MAX_MLA_WIDTH = 15
_BLIND_WIDTH = 7  # It fits LoRA and ReplaySSM at vLLM's defaults.
_CACHE_FRACTION = 0.1
# `vllm.LLM` takes these in forms that EngineArgs does not, and none bears on the width.
_NOT_INSPECTED = {
    *("compilation_config", "structured_outputs_config", "profiler_config", "pooler_config", "kv_transfer_config"),
    *("speculative_config", "scheduler_cls", "worker_cls"),
}


@dataclass(frozen=True)
class Width:
    tokens: int
    reason: str
    batch_limits: dict[str, int] = field(default_factory=dict)
    """Engine arguments that make room for it."""


def choose(arguments: Mapping[str, Any], speculation_at: Callable[[int], Any], wanted: Width | None) -> Width:
    """`speculation_at(width)` is the speculative configuration that the engine would get."""
    try:
        if not arguments.get("model"):
            raise LookupError
        plain = _configure(arguments)
    except Exception:  # If the arguments are wrong, vLLM is about to say so itself.
        return wanted or Width(_BLIND_WIDTH, "a safe guess, as the model's configuration was not given or not read")
    least = wanted.tokens if wanted else MIN_WIDTH
    limits, hard = _lora_limits(arguments, plain, least)
    if plain.model_config.is_hybrid and getattr(plain.cache_config, "use_replayssm", False):
        if hasattr(plain.model_config.hf_text_config, "linear_num_value_heads"):
            hard.append(_gdn_replay_limit(least))
        hard.append(Width(plain.cache_config.replayssm_buffer_len - 1, "ReplaySSM's buffer must hold a draft"))
    try:
        config = _configure({**arguments, **limits}, speculation_at(least))
    except Exception as error:
        raise UnsupportedSetupError(f"vLLM cannot verify drafts of {least} tokens in this set-up: {error}") from error
    chosen = wanted or min([*_preferences(config), *hard], key=lambda width: width.tokens)
    return dataclasses.replace(chosen, batch_limits=limits)


def _preferences(config: Any) -> Iterator[Width]:
    yield Width(MAX_WIDTH, "the default")
    if config.model_config.is_hybrid:
        yield Width(MAX_HYBRID_WIDTH, "a hybrid model's fused kernels take no more")
    if config.model_config.use_mla:
        yield Width(_MAX_MLA_WIDTH, "MLA's kernels pay for each drafted token at every position of the context")
    allowed = _CACHE_FRACTION * memory.cache_bytes(config)
    costs = memory.width_costs(config, range(MIN_WIDTH, MAX_WIDTH + 1))
    if fitting := [width for width, cost in costs.items() if cost <= allowed]:
        yield Width(max(fitting), f"more would take over {_CACHE_FRACTION:.0%} of the cache's memory")
    else:
        yield Width(MIN_WIDTH, f"the least, although it takes over {_CACHE_FRACTION:.0%} of the cache's memory")


def _gdn_replay_limit(least: int) -> Width:
    """vLLM finds this out only as it builds the layers."""
    if (most := versions.gdn_replay_width(versions.installed_version())) < least:
        raise UnsupportedSetupError(
            f"remove --use-replayssm: this vLLM's ReplaySSM for GDN layers verifies {most} drafted tokens, not {least}"
        )
    return Width(most, "ReplaySSM verifies no more in GDN layers")


def _lora_limits(arguments: Mapping[str, Any], plain: Any, least: int) -> tuple[dict[str, int], list[Width]]:
    """With LoRA, vLLM wants a step to hold a full draft for every request."""
    if plain.lora_config is None:
        return {}, []
    # The defaults differ between a server and `vllm.LLM`, and either may get these arguments.
    schedulers = plain.scheduler_config, _configure(arguments, context="LLM_CLASS").scheduler_config
    room = min(each.max_num_batched_tokens // each.max_num_seqs for each in schedulers) - 1
    limits = {}
    if room < least:
        if not arguments.get("max_num_batched_tokens"):
            limits["max_num_batched_tokens"] = max(each.max_num_seqs for each in schedulers) * (least + 1)
        elif not arguments.get("max_num_seqs") and arguments["max_num_batched_tokens"] > least:
            limits["max_num_seqs"] = arguments["max_num_batched_tokens"] // (least + 1)
        else:
            raise UnsupportedSetupError(
                f"with LoRA and drafts of {least} tokens, --max-num-batched-tokens must be at least "
                f"{least + 1} times --max-num-seqs"
            )
    return limits, [Width(max(room, least), "with LoRA, max_num_batched_tokens must hold max_num_seqs drafts")]


def _configure(arguments: Mapping[str, Any], speculation: Any = None, context: str = "OPENAI_API_SERVER") -> Any:
    """vLLM's own reading of the arguments, with its defaults for this hardware."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    known = {each.name for each in dataclasses.fields(EngineArgs)} - _NOT_INSPECTED
    given = {name: value for name, value in arguments.items() if name in known and value is not None}
    # vLLM writes into the values that it gets.
    parsed = EngineArgs(**copy.deepcopy(given), speculative_config=copy.deepcopy(speculation))
    return parsed.create_engine_config(UsageContext[context])
