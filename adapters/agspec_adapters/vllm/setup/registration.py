"""Describes a vLLM engine and its requests to the sidecar, which may see neither the hub nor the engine's disk."""

import copy
from typing import Any

import vllm
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config

from agspec_adapters.engine.governor import Governor
from agspec_adapters.engine.link import Link
from agspec_adapters.vllm import metrics
from agspec_adapters.vllm.failures import PluginFailures
from agspec_adapters.vllm.protocols import Request
from agspec_adapters.vllm.settings import plugin_settings
from agspec_adapters.vllm.setup import checks, drafter, recurrent, tokenizers, vllm_names
from agspec_adapters.vllm.setup.flags import REASONS_KEY
from agspec_adapters.vllm.versions import has_v2_runner, is_newer, newer_warning
from agspec_proto import lane, setups
from agspec_proto.tags import Tags, is_off
from agspec_proto.v1.engine_pb2 import EngineSetup, RegisterEngineRequest

logger = init_logger("vllm.agspec")  # vLLM shows only loggers under its own name.

_SALT_KEY = "agspec_cache_salt"


def check_engine(config: Any) -> None:
    """Refuses an unsupported engine. The model runner calls this as it is built, before it loads any weights."""
    vllm_names.check(vllm.__version__)
    checks.check_config(config, vllm.__version__)
    tokenizers.check(cached_tokenizer_from_config(config.model_config))


def connect(config: Any, found: EngineSetup) -> Link:
    """Returns a link to the sidecar. `found` has the worker's start-up findings, which override `config`."""
    model = config.model_config
    reasons = config.additional_config.get(REASONS_KEY, {}) if isinstance(config.additional_config, dict) else {}
    if config.scheduler_config.async_scheduling:
        mode = "fast"
        mode_reason = "vLLM schedules asynchronously"
    else:
        mode = "sync"
        mode_reason = (
            reasons.get("mode") or "vLLM does not schedule asynchronously with these flags or on this platform"
        )
    setup = EngineSetup(
        mode=mode,
        mode_reason=mode_reason,
        width=config.speculative_config.num_speculative_tokens,
        width_reason=reasons.get("width", "set by num_speculative_tokens"),
        runs_on_cpu=current_platform.is_cpu(),
    )
    if own := drafter.own_config(config.speculative_config):
        setup.drafter = own.custom_method or own.method
        setup.drafter_depth = own.num_speculative_tokens
    elif has_v2_runner(vllm.__version__):
        setup.unused_drafter = drafter.for_own_head(model.hf_config.to_dict())
    if setup.unused_drafter:
        logger.warning("AgSpec: %s", setups.drafter_advice(setup))
    setup.MergeFrom(found)
    if found.width_reason:
        setup.width = found.width  # Merging skips a zero.
    log = logger.warning if setup.stepped_down else logger.info
    log("AgSpec: %s", setups.describe(setup))
    if is_newer(vllm.__version__):
        logger.warning("AgSpec: %s.", newer_warning(vllm.__version__))
    if recurrent.saves_each_token(config) and setup.width > recurrent.FUSED_WIDTH:
        logger.warning(
            "AgSpec: a hybrid model reserves a state for each of the %d tokens that a request may draft. "
            "Lower num_speculative_tokens, or let `agspec serve` choose it.",
            setup.width,
        )
    request = RegisterEngineRequest(lane_version=lane.VERSION, model=model.model, setup=setup)
    tokenizers.describe(cached_tokenizer_from_config(model), request)
    settings = plugin_settings()
    timeout_s = settings.step_timeout_ms / 1000
    return Link(
        settings.engine_address,
        request,
        vocab_size=model.get_vocab_size(),
        timeout_s=timeout_s,
        failures=PluginFailures(),
    )


def governor(link: Link, *, has_drafter: bool = False) -> Governor:
    """Returns a governor, which pauses drafting that loses time. Its timings go to `agspec status` and /metrics."""

    def report(gain: lane.Gain) -> None:
        link.gains.append(gain)
        metrics.add(metrics.DECODE_SECONDS, "with", gain.micros / 1e6)
        metrics.add(metrics.DECODE_SECONDS, "without", gain.micros_alone / 1e6)

    return Governor(report, has_drafter=has_drafter, is_on=plugin_settings().governor)


def disconnect(link: Link) -> None:
    link.close()
    if link.failures.counts:
        logger.info("AgSpec: failures by reason: %s", dict(link.failures.counts))


def tags_of(request: Any) -> Tags | None:
    """Returns the tags that name the request's session, or None if it opts out, pools or has no prompt token ids."""
    if request.sampling_params is None or request.prompt_token_ids is None:
        return None
    arguments = request.sampling_params.extra_args or {}
    salt = request.cache_salt if hasattr(request, "cache_salt") else arguments.get(_SALT_KEY)
    return None if is_off(arguments) else Tags.of(arguments)._replace(cache_salt=salt or "")


def carry_salt(request: Request) -> None:
    """Copies the cache salt into the sampling parameters, since the worker gets those but not the salt."""
    params = request.sampling_params
    if params is not None and (request.cache_salt or _SALT_KEY in (params.extra_args or ())):
        params = copy.copy(params)  # Other requests may share the parameters.
        request.sampling_params = params
        params.extra_args = (params.extra_args or {}) | {_SALT_KEY: request.cache_salt}
