"""Chooses the draft width: how many positions vLLM reserves for each request's draft."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.settings import UnsupportedSetupError, plugin_settings
from agspec_adapters.vllm.setup import memory, recurrent

MIN_WIDTH = 4
MAX_WIDTH = 64
_BLIND_WIDTH = 7  # This width is for a model that cannot be inspected. It fits LoRA and ReplaySSM at vLLM's defaults.
_CACHE_FRACTION = 0.1
_TOKENS = operator.attrgetter("tokens")
# `vllm.LLM` takes these in forms that EngineArgs does not, and none bears on the width.
_NOT_INSPECTED = {
    *("compilation_config", "structured_outputs_config", "profiler_config", "pooler_config"),
    *("speculative_config", "scheduler_cls", "worker_cls"),
}


@dataclass(frozen=True)
class Width:
    tokens: int
    reason: str
    arguments: dict[str, int] = field(default_factory=dict)
    """These engine arguments make room for the width."""


class _LoraLimits(NamedTuple):
    arguments: dict[str, int]
    """These engine arguments make room for the least width."""
    widths: list[Width]
    """The chosen width may exceed none of these."""


def choose(arguments: Mapping[str, Any], speculation_at: Callable[[int], Any], wanted: Width | None) -> Width:
    """`speculation_at(width)` is the speculative configuration that the engine would get."""
    try:
        if not arguments.get("model"):
            raise LookupError
        plain = _configure(arguments)
    except Exception:  # If the arguments are wrong, vLLM is about to say so itself.
        return wanted or Width(_BLIND_WIDTH, "a safe guess, as the model's configuration was not given or not read")
    if recurrent.shares_states(plain):
        wanted = wanted or Width(MIN_WIDTH, "a hybrid model needs the same on each side of a KV connector")
    least = wanted.tokens if wanted else MIN_WIDTH
    added, limits = _lora_limits(arguments, plain, least)
    try:
        config = _configure({**arguments, **added}, speculation_at(least))
    except Exception as error:
        raise UnsupportedSetupError(f"vLLM cannot verify drafts of {least} tokens in this set-up: {error}") from error
    least = config.num_speculative_tokens  # A model drafter may be deeper.
    if recurrent.uses_replayssm(config) and recurrent.is_gdn(config) and recurrent.replayssm_width(config) < least:
        raise UnsupportedSetupError(
            f"remove --use-replayssm: this vLLM's ReplaySSM for GDN layers verifies "
            f"{recurrent.replayssm_width(config)} drafted tokens, not {least}"
        )
    chosen = wanted or min([*_preferences(config), *limits], key=_TOKENS)
    replaying = None if wanted else _with_replayssm({**arguments, **added}, plain, speculation_at(least))
    if replaying:
        other = min([*_preferences(replaying), *limits], key=_TOKENS)
        if other.tokens > max(chosen.tokens, least - 1):
            chosen = other
            added = added | {"use_replayssm": True}
    return dataclasses.replace(chosen, arguments=added)


def must_stay(arguments: Mapping[str, Any]) -> bool:
    """Returns whether other engines count on the width, so that a failed start may not be retried with another."""
    try:
        return bool(arguments.get("kv_transfer_config")) and recurrent.shares_states(_configure(arguments))
    except Exception:  # If the arguments are wrong, vLLM is about to say so itself.
        return False


def _preferences(config: Any) -> Iterator[Width]:
    yield Width(MAX_WIDTH, "the default")
    if recurrent.uses_single_state(config):
        yield Width(recurrent.SINGLE_STATE_WIDTH, "the default for GDN layers, with a single state for each request")
    elif recurrent.uses_replayssm(config) and recurrent.replayssm_width(config):
        yield Width(recurrent.replayssm_width(config), "the most for vLLM's ReplaySSM")
    elif config.model_config.is_hybrid:
        yield Width(recurrent.FUSED_WIDTH, "a hybrid model's fused kernels take no more")
    allowed = _CACHE_FRACTION * memory.cache_bytes(config)
    costs = memory.width_costs(config, range(MIN_WIDTH, MAX_WIDTH + 1))
    too_much = f"over {_CACHE_FRACTION:.0%} of the cache's memory; a lower --max-num-seqs may allow more"
    if fitting := [width for width, cost in costs.items() if cost <= allowed]:
        yield Width(max(fitting), f"more would take {too_much}")
    else:
        yield Width(MIN_WIDTH, f"the least, although it takes {too_much}")


def _with_replayssm(arguments: Mapping[str, Any], plain: Any, speculation: Any) -> Any:
    """Returns the VllmConfig with ReplaySSM on, or None if the model, the user's flags or the settings forbid that.

    AgSpec chooses ReplaySSM only for GDN layers on a tested release. No GPU has run its other kernels with our drafts.
    """
    if not (recurrent.is_gdn(plain) and recurrent.runs_gpu_kernels(plain)) or recurrent.uses_single_state(plain):
        return None
    if not versions.is_tested(versions.installed_version()):
        return None
    # `step_down` names what a failed start has given up. Anything beyond CUDA graphs includes wide drafts.
    if arguments.get("use_replayssm") is not None or plugin_settings().step_down not in (None, "graphs"):
        return None
    try:
        config = _configure({**arguments, "use_replayssm": True}, speculation)
        works = recurrent.uses_replayssm(config) and recurrent.replayssm_width(config)
        return config if works and not recurrent.gdn_refuses_replayssm(config) else None
    except Exception:  # vLLM has many reasons to refuse ReplaySSM, such as a KV connector.
        return None


def _lora_limits(arguments: Mapping[str, Any], plain: Any, least: int) -> _LoraLimits:
    """With LoRA, vLLM wants a step to hold a full draft for every request."""
    if plain.lora_config is None:
        return _LoraLimits({}, [])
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
    widest = Width(max(room, least), "with LoRA, max_num_batched_tokens must hold max_num_seqs drafts")
    return _LoraLimits(limits, [widest])


def _configure(arguments: Mapping[str, Any], speculation: Any = None, context: str = "OPENAI_API_SERVER") -> Any:
    """Returns the VllmConfig that vLLM makes of the arguments, with its defaults for this hardware."""
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    known = {each.name for each in dataclasses.fields(EngineArgs)} - _NOT_INSPECTED
    given = {name: value for name, value in arguments.items() if name in known and value is not None}
    connector = given.get("kv_transfer_config")
    if isinstance(connector, dict):
        given["kv_transfer_config"] = KVTransferConfig(**connector)  # `vllm.LLM` converts a dict in this way too.
    # vLLM writes into the values that it gets.
    parsed = EngineArgs(**copy.deepcopy(given), speculative_config=copy.deepcopy(speculation))
    return parsed.create_engine_config(UsageContext[context])
