"""Has the V1 model runner treat steps without drafts as it would with no speculation."""

import functools
import sys
from typing import Any, NamedTuple

import vllm

from agspec_adapters.vllm.setup.options import without_speculation
from agspec_adapters.vllm.versions import verifies_every_step


def needs_plain_steps(params: Any) -> bool:
    """Its verifier ignores these, or draws other random numbers. The V2 runner honours all."""
    is_seeded = params.seed is not None and params.temperature > 0
    return bool(is_seeded or params.logit_bias or params.min_p)


def longest_draft(request: Any) -> int:
    """Before `min_tokens` are written, the verifier bans stop tokens after a draft, even where it goes past them."""
    params = request.sampling_params
    if needs_plain_steps(params):
        return 0
    missing_tokens: int = params.min_tokens - request.num_output_tokens
    return missing_tokens - 1 if missing_tokens > 0 else sys.maxsize


def needs_plain_batches(params: Any) -> bool:
    """Its verifier drops these even for a request that has no draft itself."""
    return bool(getattr(params, "logprob_token_ids", None))


@functools.cache
def keep_logits_processors() -> None:
    """Beside speculation the runner builds none for `min_p` and `logit_bias`, though they work where no draft is."""
    from vllm.v1.worker import gpu_model_runner

    build = gpu_model_runner.build_logitsprocs

    def build_as_plain(config: Any, device: Any, pins: bool, pools: bool, custom: Any = ()) -> Any:
        # vLLM still refuses the user's own, which would apply to every request.
        return build(config if custom else without_speculation(config), device, pins, pools, custom)

    gpu_model_runner.build_logitsprocs = build_as_plain


class _NoDrafts(NamedTuple):
    logits_indices: Any


@functools.cache
def skip_verifier_without_drafts() -> None:
    """Have steps without a draft use the plain sampler, as they would with no speculation.

    0.32 runs its verifier at every step, which copies the logits twice: 5% of a small model's step.
    It has no hook for this, so two methods are wrapped, and only on the release where that is tested.
    """
    if not verifies_every_step(vllm.__version__):
        return
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    describe, sample = GPUModelRunner._calc_spec_decode_metadata, GPUModelRunner._sample

    def describe_drafts(runner: Any, draft_lens: Any, token_ends: Any) -> Any:
        if draft_lens.any():
            return describe(runner, draft_lens, token_ends)
        return _NoDrafts(runner.query_start_loc.gpu[1 : len(draft_lens) + 1] - 1)

    def sample_or_verify(runner: Any, logits: Any, drafts: Any) -> Any:
        return sample(runner, logits, None if isinstance(drafts, _NoDrafts) else drafts)

    GPUModelRunner._calc_spec_decode_metadata, GPUModelRunner._sample = describe_drafts, sample_or_verify
