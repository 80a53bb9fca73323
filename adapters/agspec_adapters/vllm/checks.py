"""Refuses, at start-up, the set-ups that would crash later or never draft."""

import json
import math
import os
import pkgutil
from typing import Any

from agspec_adapters.vllm.releases import METHOD, PROPOSER, SCHEDULER, WORKER, UnsupportedSetupError, engine_arguments

_DEFAULT_TIMEOUT_MS = "10"


def check_config(config: Any, version: str) -> None:
    """`config` is a VllmConfig."""
    wanted = engine_arguments(version)
    speculation = config.speculative_config
    if config.scheduler_config.async_scheduling:
        raise UnsupportedSetupError("AgSpec needs --no-async-scheduling: a draft depends on the previous step's tokens")
    if config.parallel_config.pipeline_parallel_size > 1:
        raise UnsupportedSetupError("AgSpec does not support pipeline parallelism; use tensor parallelism")
    if speculation is None or not _is_ours(speculation):
        raise UnsupportedSetupError(
            f"on vLLM {version}, AgSpec needs --speculative-config '{json.dumps(wanted['speculative_config'])}'"
        )
    if speculation.rejection_sample_method != "standard":
        raise UnsupportedSetupError('AgSpec needs "rejection_sample_method": "standard" to keep the output')
    if "worker_cls" in wanted and not _derives_from(config.parallel_config.worker_cls, WORKER):
        raise UnsupportedSetupError(f"on vLLM {version}, AgSpec needs --worker-cls {WORKER}, or a subclass of it")


def check_scheduler(config: Any) -> None:
    if not _derives_from(config.scheduler_config.scheduler_cls, SCHEDULER):
        raise UnsupportedSetupError(f"AgSpec needs --scheduler-cls {SCHEDULER}, or a subclass of it")


def step_timeout_s() -> float:
    text = os.environ.get("AGSPEC_STEP_TIMEOUT_MS") or _DEFAULT_TIMEOUT_MS
    try:
        timeout_ms = float(text)
    except ValueError:
        timeout_ms = math.nan
    if not 0 < timeout_ms <= 60_000:
        raise UnsupportedSetupError(f"AGSPEC_STEP_TIMEOUT_MS must be a number above 0, up to 60000, not {text!r}")
    return timeout_ms / 1000


def _is_ours(speculation: Any) -> bool:
    # vLLM moves the name of a registered method to a field of its own.
    return getattr(speculation, "custom_method", None) == METHOD or speculation.model == PROPOSER


def _derives_from(given: type | str | None, ours: str) -> bool:
    if given == ours:
        return True  # Without importing a worker into the scheduler's process, or the reverse.
    if isinstance(given, str):
        given = pkgutil.resolve_name(":".join(given.rsplit(".", 1)))
    return isinstance(given, type) and ours in (f"{base.__module__}.{base.__name__}" for base in given.__mro__)
