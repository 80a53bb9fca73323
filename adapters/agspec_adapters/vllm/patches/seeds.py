"""Gives a seeded request plain decoding's text, whatever was drafted.

vLLM accepts a drafted token by a random number of its own, so the text would depend on the drafts. Here each position
is sampled as plain decoding would, and a drafted token stands if it is the one sampled. A draft is a fixed guess, so
its tokens are accepted just as often.

Replaces:
    vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler._verify
Test: tests/e2e/test_random.py::test_the_short_run_finds_a_planted_fault
Needless with: a `rejection_sample_method` that compares a fixed draft with the seeded sample.
"""

from typing import Any

import torch
from torch import Tensor


def verify_by_sampling(verifier: Any) -> None:
    """Patches the runner's RejectionSampler. A batch in which no request samples with a seed is left to vLLM."""
    sampler = verifier.sampler
    verify = verifier._verify

    def verify_seeded(logits: Tensor, draft_logits: Any, inputs: Tensor, positions: Tensor, *batch: Any) -> Any:
        # vLLM calls these cu_num_logits, idx_mapping(_np), expanded_idx_mapping, expanded_local_pos and a length bound.
        offsets, slots, slots_np, row_slots, places, seq_lens = batch
        states = sampler.sampling_states
        is_seeded = states.seeds_set[slots_np] & (states.temperature.np[slots_np] > 0)
        if not is_seeded.any():
            return verify(logits, draft_logits, inputs, positions, *batch)
        tokens, processed = sampler.sample(
            logits, row_slots, slots, slots_np, positions, inputs, places, seq_lens, return_logprobs=True
        )
        rows = offsets[:-1, None] + torch.arange(verifier.num_speculative_steps + 1, device=logits.device)
        is_drafted = rows[:, 1:] < offsets[1:, None]
        rows = rows.clamp(max=len(tokens) - 1)
        sampled = tokens[rows]
        # A row's input is the token that was drafted for the row before it.
        matches = is_drafted & (sampled[:, :-1] == inputs[rows[:, 1:]])
        accepted = matches.cumprod(1).sum(1)  # The product is zero from the first mismatch on.
        counts = (1 + accepted).int()
        if sampler.trace_replay_state is not None:
            sampler.trace_replay_state.apply_trace_to_verified(sampled, counts, inputs, offsets, slots)
        return processed, sampled, counts

    verifier._verify = verify_seeded
