"""Merges AgSpec's engine arguments into the user's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.settings import UnsupportedSetupError, plugin_settings
from agspec_adapters.vllm.setup import checks, drafter, vllm_names, width
from agspec_adapters.vllm.setup.flags import METHOD, PROPOSER, REASONS_KEY, SCHEDULER, WORKER, speculative_config
from agspec_adapters.vllm.setup.width import MAX_WIDTH
from agspec_proto.settings import MAX_CAP

_SHORTHANDS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}


def merge(yours: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the user's engine arguments, `yours`, with AgSpec's. The width is `num_speculative_tokens`."""
    version = versions.installed_version()
    versions.check_version(version)
    settings = plugin_settings()
    merged = {name: value for name, value in yours.items() if name not in _SHORTHANDS}
    speculation = _speculation(yours)
    own = (speculation.get("speculator_options") or {}).get(drafter.OPTION) or {}
    names_classes = yours.get("scheduler_cls") or yours.get("worker_cls") not in (None, "auto")
    # Engines that pass recurrent states to each other must keep one width, so none of them may step down alone.
    step_down = None if settings.step_down and width.must_stay(merged) else settings.step_down
    # `step_down` names what to give up after a failed start. "retrieval" leaves only the user's own drafter, but a
    # user's scheduler or worker class derives from AgSpec's, and so still needs AgSpec's other arguments.
    if step_down == "retrieval" and not names_classes:
        return merged | {"speculative_config": own or None}
    vllm_names.check(version)  # A release newer than those tested must still have every name that the plugin uses.
    merged["scheduler_cls"] = yours.get("scheduler_cls") or SCHEDULER
    if versions.has_v2_runner(version) and yours.get("worker_cls") in (None, "auto"):
        merged["worker_cls"] = WORKER
    reasons = {}
    drafter.check(own)
    drafter.check_verifies(speculation)  # An engine that is set up only to read prompts cannot verify drafts.
    if obstacle := _sync_reason(merged, version, settings.mode):
        if own:
            raise UnsupportedSetupError(f"{checks.DRAFTER_NEEDS_FAST_MODE}, but {obstacle}")
        merged["async_scheduling"] = False
        reasons["mode"] = obstacle
    checks.check_choices(
        version,
        scheduler_cls=merged["scheduler_cls"],
        worker_cls=merged.get("worker_cls"),
        async_scheduling=yours.get("async_scheduling"),
        pipeline_parallel_size=yours.get("pipeline_parallel_size") or 1,
        rejection_sample_method=(own or speculation).get("rejection_sample_method", "standard"),
    )

    def speculation_at(width: int) -> dict[str, Any]:
        ours = speculative_config(version, width)
        return ours | speculation | ours

    chosen = width.choose(merged, speculation_at, _set_width(speculation, settings.cap))
    if step_down == "width" and chosen.tokens > width.MIN_WIDTH:
        chosen = dataclasses.replace(chosen, tokens=width.MIN_WIDTH, reason="stepped down")
    depth = own.get("num_speculative_tokens") or 0
    if depth > chosen.tokens:
        chosen = dataclasses.replace(chosen, tokens=depth, reason="the drafter's depth")
    merged |= chosen.arguments | {"speculative_config": speculation_at(chosen.tokens)}
    reasons["width"] = chosen.reason
    additional = yours.get("additional_config") or {}
    if isinstance(additional, dict):
        # Arguments that are merged a second time keep the reasons from the first.
        merged["additional_config"] = additional | {REASONS_KEY: reasons | additional.get(REASONS_KEY, {})}
    return merged


def _speculation(yours: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the user's part of AgSpec's speculative configuration. A drafter's is nested inside, unchanged."""
    given = yours.get("speculative_config") or {}
    if not isinstance(given, Mapping):
        raise UnsupportedSetupError(f"speculative_config must be a dict, not {type(given).__name__}")
    speculation = {key.replace("-", "_"): value for key, value in given.items()}
    for name, key in _SHORTHANDS.items():
        if yours.get(name) is not None:
            if key in speculation:
                raise UnsupportedSetupError(f"{name} and speculative_config both set {key}; remove one")
            speculation[key] = yours[name]
    is_ours = speculation.get("method", METHOD) == METHOD and speculation.get("model") in (None, METHOD)
    if is_ours or speculation.get("model") == PROPOSER:
        return speculation
    return {"speculator_options": {drafter.OPTION: speculation}}


def _sync_reason(arguments: Mapping[str, Any], version: str, mode: str) -> str:
    """Returns why scheduling must be synchronous, or "" if vLLM may schedule asynchronously (the fast mode)."""
    if mode == "sync" and arguments.get("async_scheduling"):
        raise UnsupportedSetupError("remove --async-scheduling, or the setting `mode`, which is sync")
    if mode == "sync":
        return "the setting `mode` is sync"
    if obstacle := checks.fast_mode_obstacle(version, arguments["scheduler_cls"]):
        return obstacle
    return "asynchronous scheduling was switched off" if arguments.get("async_scheduling") is False else ""


def _set_width(speculation: Mapping[str, Any], cap: int | None) -> width.Width | None:
    """Returns the width that the user has set, if any."""
    tokens = speculation.get("num_speculative_tokens")
    if tokens is not None:
        if not isinstance(tokens, int) or not 1 <= tokens <= MAX_CAP:
            raise UnsupportedSetupError(f"num_speculative_tokens must be from 1 to {MAX_CAP}, not {tokens!r}")
        return width.Width(tokens, "set by num_speculative_tokens")
    return width.Width(min(cap, MAX_WIDTH), "set by `cap`") if cap else None
