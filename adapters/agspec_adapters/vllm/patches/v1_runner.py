"""Has the V1 model runner treat steps without drafts as it would with no speculation.

Replaces:
    vllm.v1.sample.logits_processor:build_logitsprocs
    vllm.v1.worker.gpu_model_runner:GPUModelRunner._calc_spec_decode_metadata
    vllm.v1.worker.gpu_model_runner:GPUModelRunner._sample
    vllm.v1.worker.gpu_model_runner:GPUModelRunner.sample_tokens
Test: tests/e2e/test_random.py::test_the_same_holds_on_the_v1_runner
Needless with: the V2 model runner, which vLLM has from 0.35 on.
"""

import functools
from typing import Any, NamedTuple

import vllm

from agspec_adapters.vllm.patches.request_options import without_speculation
from agspec_adapters.vllm.versions import verifies_every_step


@functools.cache
def keep_logits_processors() -> None:
    """Keeps the logits processors for `min_p` and `logit_bias`.

    Beside speculation the runner would build neither, though both work for requests without a draft.
    """
    from vllm.v1.worker import gpu_model_runner

    build = gpu_model_runner.build_logitsprocs

    def build_as_plain(config: Any, device: Any, pins: bool, pools: bool, custom: Any = ()) -> Any:
        # vLLM still refuses a user's own logits processors, which would apply to every request.
        return build(config if custom else without_speculation(config), device, pins, pools, custom)

    gpu_model_runner.build_logitsprocs = build_as_plain


class _NoDrafts(NamedTuple):
    """Stands in for the SpecDecodeMetadata of a step without drafts."""

    logits_indices: Any


@functools.cache
def skip_verifier_without_drafts() -> None:
    """Has steps without a draft use the plain sampler, as they would with no speculation.

    vLLM 0.32 runs the rejection sampler at every step, which copies the logits twice: 5% of a small model's step.
    vLLM has no hook for this, so two methods are wrapped, and only on the release where that is tested.
    """
    if not verifies_every_step(vllm.__version__):
        return
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    describe = GPUModelRunner._calc_spec_decode_metadata
    sample = GPUModelRunner._sample

    def describe_drafts(runner: Any, draft_lens: Any, token_ends: Any) -> Any:
        if draft_lens.any():
            return describe(runner, draft_lens, token_ends)
        return _NoDrafts(runner.query_start_loc.gpu[1 : len(draft_lens) + 1] - 1)

    def sample_or_verify(runner: Any, logits: Any, drafts: Any) -> Any:
        return sample(runner, logits, None if isinstance(drafts, _NoDrafts) else drafts)

    GPUModelRunner._calc_spec_decode_metadata = describe_drafts
    GPUModelRunner._sample = sample_or_verify


@functools.cache
def keep_seeds_through_chunks() -> None:
    """Keeps the V1 runner alive when a seeded request's prompt is read in chunks, as when drafts use up the budget.

    The runner samples after each chunk and then rewinds the request's generator, and a CPU's generator cannot be
    rewound. So the generator is hidden from the sampler until the prompt's last chunk.
    """
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    if not current_platform.is_cpu():
        return
    sample_tokens = GPUModelRunner.sample_tokens

    def sample_with_finished_prompts(runner: Any, *args: Any, **kwargs: Any) -> Any:
        generators = runner.input_batch.generators
        hidden = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
        try:
            return sample_tokens(runner, *args, **kwargs)
        finally:
            generators.update(hidden)

    GPUModelRunner.sample_tokens = sample_with_finished_prompts
