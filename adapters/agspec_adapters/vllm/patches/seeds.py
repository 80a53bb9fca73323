"""Gives a seeded request plain decoding's text, whatever was drafted.

vLLM accepts a drafted token by a random number of its own, so the text would depend on the drafts. Here each position
is sampled as plain decoding would, and a drafted token stands if it is the one sampled. A draft is a fixed guess, so
that is just as likely.

Replaces:
    vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler._verify
Test: tests/e2e/test_random.py::test_the_short_run_finds_a_planted_fault
Needless with: a `rejection_sample_method` that compares a fixed draft with the seeded sample.
"""

from typing import Any

import torch


def verify_by_sampling(verifier: Any) -> None:
    """`verifier` is the runner's RejectionSampler. A batch without a seed keeps vLLM's own way."""
    sampler, verify = verifier.sampler, verifier._verify

    def verify_seeded(logits: Any, draft_logits: Any, inputs: Any, positions: Any, *batch: Any) -> Any:
        offsets, slots, slots_np, row_slots, places, seq_lens = batch
        states = sampler.sampling_states
        if not (states.seeds_set[slots_np] & (states.temperature.np[slots_np] > 0)).any():
            return verify(logits, draft_logits, inputs, positions, *batch)
        tokens, processed = sampler.sample(
            logits, row_slots, slots, slots_np, positions, inputs, places, seq_lens, return_logprobs=True
        )
        rows = offsets[:-1, None] + torch.arange(verifier.num_speculative_steps + 1, device=logits.device)
        is_drafted = rows[:, 1:] < offsets[1:, None]
        rows = rows.clamp(max=len(tokens) - 1)
        sampled = tokens[rows]
        stands = is_drafted & (sampled[:, :-1] == inputs[rows[:, 1:]])  # A row's input is the draft for the one before.
        counts = (1 + stands.cumprod(1).sum(1)).int()
        if sampler.trace_replay_state is not None:
            sampler.trace_replay_state.apply_trace_to_verified(sampled, counts, inputs, offsets, slots)
        return processed, sampled, counts

    verifier._verify = verify_seeded
