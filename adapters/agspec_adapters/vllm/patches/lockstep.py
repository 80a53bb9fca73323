"""Data-parallel ranks that share experts run every step together, and are all padded to the largest.

Replaces:
    vllm.v1.worker.gpu.model_runner:GPUModelRunner.execute_model
Test: tests/e2e/test_serve_options.py::test_ranks_that_share_experts_keep_their_graphs_and_idle_cheaply
Needless with: a hook for the query length of an idle rank's dummy run.
"""

import sys
from typing import Any

import torch
from vllm.distributed.parallel_state import get_dp_group

from agspec_adapters.vllm.protocols import SchedulerOutput


class Lockstep:
    """Keeps such ranks at one draft length, without which none of them replays a uniform full graph."""

    def __init__(self, runner: Any, *, is_uniform: bool) -> None:
        self._runner = runner
        # With elastic expert parallelism, ranks that join later could not be relied on to vote.
        self._votes = is_uniform and not runner.parallel_config.enable_elastic_ep
        self._execute = runner.execute_model
        runner.execute_model = self._execute_or_idle

    def agree(self, wanted: int = 0, most: int = sys.maxsize) -> int:
        """Returns the draft length: the ranks' longest `wanted`, cut to their least `most`. All call it once a step."""
        if not self._votes:
            return wanted
        group = get_dp_group()
        votes = torch.zeros(2, group.world_size, dtype=torch.int64)
        # A dead rank's votes stay zero, so `most` is sent in a form in which zero means no limit.
        votes[:, group.rank_in_group] = torch.tensor([wanted, most - sys.maxsize])
        group.cpu_all_reduce_(votes)
        longest_wanted = int(votes[0].max())
        least_most = sys.maxsize + int(votes[1].min())
        return min(longest_wanted, least_most)

    def _execute_or_idle(self, step: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        """Gives an idle rank's dummy request the agreed draft length, where vLLM would use the maximum."""
        if kwargs.get("dummy_run") and list(step.num_scheduled_tokens.values()) == [self._runner.decode_query_len]:
            tokens = 1 + self.agree()
            step.total_num_scheduled_tokens = tokens
            step.num_scheduled_tokens = dict.fromkeys(step.num_scheduled_tokens, tokens)
        return self._execute(step, *args, **kwargs)
