"""Refuses, before any weights load, the set-ups that would crash later or never draft. Imports no vLLM."""

import json
import logging
import pkgutil
from typing import Any

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.settings import UnsupportedSetupError, plugin_settings
from agspec_adapters.vllm.setup import drafter
from agspec_adapters.vllm.setup.flags import SCHEDULER, WORKER, is_ours, speculative_config
from agspec_adapters.vllm.setup.width import MAX_WIDTH

DRAFTER_NEEDS_FAST_MODE = "AgSpec adds to a model drafter only in the fast mode"


def check_config(config: Any, version: str) -> None:
    """Raises UnsupportedSetupError unless AgSpec can run with this VllmConfig on this version of vLLM."""
    versions.check_version(version)
    speculation = config.speculative_config
    scheduling = config.scheduler_config
    if not is_ours(speculation):
        wanted = json.dumps(speculative_config(version, MAX_WIDTH))
        raise UnsupportedSetupError(f"on vLLM {version}, AgSpec needs --speculative-config '{wanted}'")
    drafter.check_verifies(vars(speculation))
    check_choices(
        version,
        scheduler_cls=scheduling.scheduler_cls,
        worker_cls=config.parallel_config.worker_cls,
        async_scheduling=scheduling.async_scheduling,
        pipeline_parallel_size=config.parallel_config.pipeline_parallel_size,
        rejection_sample_method=speculation.rejection_sample_method,
    )
    if plugin_settings().mode == "sync" and scheduling.async_scheduling:
        # A warning is enough: vLLM has settled the mode by now, and the fast mode works.
        logging.getLogger("vllm.agspec").warning(
            "AgSpec: the setting `mode` is sync, but it needs --no-async-scheduling"
        )
    if drafter.depth_of(speculation) and not scheduling.async_scheduling:
        raise UnsupportedSetupError(f"{DRAFTER_NEEDS_FAST_MODE}, and vLLM does not schedule asynchronously here")
    if getattr(config.parallel_config, "prefill_context_parallel_size", 1) > 1:
        raise UnsupportedSetupError("AgSpec does not support prefill context parallelism")


def check_choices(
    version: str,
    *,
    scheduler_cls: Any,
    worker_cls: Any,
    async_scheduling: bool | None,
    pipeline_parallel_size: int,
    rejection_sample_method: str,
) -> None:
    if not _derives_from(scheduler_cls, SCHEDULER):
        raise UnsupportedSetupError(f"AgSpec needs --scheduler-cls {SCHEDULER}, or a subclass of it")
    if versions.has_v2_runner(version) and not _derives_from(worker_cls, WORKER):
        raise UnsupportedSetupError(f"on vLLM {version}, AgSpec needs --worker-cls {WORKER}, or a subclass of it")
    obstacle = fast_mode_obstacle(version, scheduler_cls)
    if async_scheduling and obstacle:
        raise UnsupportedSetupError(f"AgSpec needs --no-async-scheduling here: {obstacle}")
    if pipeline_parallel_size > 1:
        raise UnsupportedSetupError("AgSpec does not support pipeline parallelism; use tensor parallelism")
    if rejection_sample_method != "standard":
        raise UnsupportedSetupError('AgSpec needs "rejection_sample_method": "standard" to keep the output')


def fast_mode_obstacle(version: str, scheduler_cls: Any) -> str:
    """Returns why the fast mode (drafting under async scheduling) cannot run, or an empty string if it can."""
    if not versions.has_v2_runner(version):
        return "the fast mode needs vLLM 0.35 or later"
    if _name(scheduler_cls) != SCHEDULER:
        return "a subclass of AgSpec's scheduler is synchronous"
    return ""


def _name(given: Any) -> Any:
    return f"{given.__module__}.{given.__name__}" if isinstance(given, type) else given


def _derives_from(given: Any, ours: str) -> bool:
    if given == ours:
        return True  # Comparing names avoids importing a worker into the scheduler's process, or the reverse.
    if isinstance(given, str):
        try:
            given = pkgutil.resolve_name(":".join(given.rsplit(".", 1)))
        except (ImportError, AttributeError, ValueError) as error:
            raise UnsupportedSetupError(f"{given} is to replace {ours}, but cannot be imported: {error}") from error
    return isinstance(given, type) and ours in map(_name, given.__mro__)
