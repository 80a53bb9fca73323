"""Lets the ranks of an engine come to one decision."""

from vllm.v1.worker.gpu_worker import _min_across_ranks


def holds_on_all_ranks(condition: bool) -> bool:
    """Returns whether every rank passed True. This is a collective, so every rank must call it."""
    return bool(_min_across_ranks(int(condition)))
