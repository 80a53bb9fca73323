"""Lets the plugin's start-up check of drafts read a step's logits, and choose the tokens that the step samples.

Replaces:
    vllm.v1.worker.gpu.sample.sampler:Sampler.apply_sampling_params
Test: tests/e2e/test_self_check.py::test_after_a_fault_it_steps_down_and_answers_correctly
Needless with: logits processors that vLLM also applies to the positions of a draft.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


@contextlib.contextmanager
def replaced_logits(runner: Any, replace: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Iterator[None]:
    """Has the sampler use `replace(logits, row_slots, positions)`, with each row's request slot and position."""
    sampler = runner.sampler
    apply = sampler.apply_sampling_params
    sharder = runner.batch_sharder

    def apply_to_replaced(
        logits: Tensor, row_slots: Tensor, slots: Tensor, slots_np: Any, positions: Tensor, *rest: Any, **options: Any
    ) -> Any:
        return apply(replace(logits, row_slots, positions), row_slots, slots, slots_np, positions, *rest, **options)

    sampler.apply_sampling_params = apply_to_replaced
    runner.batch_sharder = None  # Without the sharder, each rank sees the logits of every row.
    try:
        yield
    finally:
        sampler.apply_sampling_params = apply
        runner.batch_sharder = sharder
