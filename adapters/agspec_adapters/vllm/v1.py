"""The stub that makes the V1 model runner verify drafts. The scheduler supplies them."""

import functools
from typing import Any

import vllm

from agspec_adapters.vllm.checks import check_scheduler

__all__ = ["Proposer"]


class Proposer:
    def __init__(self, vllm_config: Any) -> None:
        check_scheduler(vllm_config)
        _skip_verifier_without_drafts()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """The CPU runner calls this on every proposer."""

    def propose(self, sampled: list[list[int]], *args: Any, **kwargs: Any) -> list[list[int]]:
        return [[] for _ in sampled]


@functools.cache
def _skip_verifier_without_drafts() -> None:
    """Have steps without a draft use the plain sampler, as they would with no speculation.

    0.32 runs its verifier at every step, which copies the logits twice: 5% of a small model's step.
    It has no hook for this, so the method is wrapped, and only on the release where that is tested.
    """
    if not vllm.__version__.startswith("0.32."):
        return
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    sample = GPUModelRunner._sample

    def sample_or_verify(runner: Any, logits: Any, drafts: Any) -> Any:
        return sample(runner, logits, drafts if drafts is not None and any(drafts.num_draft_tokens) else None)

    GPUModelRunner._sample = sample_or_verify
