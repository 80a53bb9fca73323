"""Tries steps with drafts, and steps down until they are right: to simpler graphs, a narrow width, and no drafts."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import get_world_group
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import _min_across_ranks

from agspec_adapters.vllm.patches.graphs import Graphs, Level
from agspec_adapters.vllm.worker.self_check import trials
from agspec_adapters.vllm.worker.self_check.dummy_requests import CannotCheckError, DummyRequests
from agspec_adapters.vllm.worker.self_check.dummy_runner import DummyRunner
from agspec_adapters.vllm.worker.self_check.reference import Reference
from agspec_adapters.vllm.worker.self_check.trials import Trial, Trials

logger = init_logger("vllm.agspec")

_LEAST_SAME_PROPOSALS = 0.5  # Rounding changes a few, and a broken graph nearly all.
_UNGRAPHED_SIZES = [2**power for power in range(1, 10)]


class SelfCheckError(RuntimeError):
    """This engine must not serve."""


@dataclass
class Attempt:
    """One run of all the trials, with one level of graphs and one width."""

    width: int
    fault: str = ""
    """Describes the first wrong step. It is empty if all steps were right."""
    fault_has_drafts: bool = False
    steps: int = 0
    full_steps: int = 0
    """Those that replayed a full graph."""
    proposals: int = 0
    same_proposals: int = 0

    @property
    def has_broken_drafter(self) -> bool:
        return self.same_proposals < _LEAST_SAME_PROPOSALS * self.proposals


class Checker:
    def __init__(self, runner: Any, graphs: Graphs, dummy_runner: DummyRunner, requests: DummyRequests) -> None:
        self._runner, self._graphs, self._dummy_runner, self._requests = runner, graphs, dummy_runner, requests
        self._captured = graphs.level
        graphs.use(Level.NONE)
        try:
            self.reference = Reference(dummy_runner, requests)
        finally:
            graphs.use(self._captured)

    def step_down_until_right(self, width: int, narrow_width: int) -> Attempt:
        """Returns the attempt that passed, with the fault of the first attempt. Leaves the graphs at its level."""
        graphs = self._graphs
        attempt = self._attempt(width)
        first_fault = attempt.fault
        while attempt.fault:
            has_graphs = bool(graphs.captured())
            # Simpler graphs for steps without drafts would make the engine slower than plain decoding.
            if has_graphs and (graphs.level == Level.ALL or not attempt.fault_has_drafts):
                graphs.use(Level(graphs.level + 1))
            elif attempt.fault_has_drafts:
                width = narrow_width if width > narrow_width else 0
            elif self.reference.is_conclusive:
                raise SelfCheckError(f"AgSpec's self-check failed even without drafts or graphs: {attempt.fault}")
            else:
                graphs.use(self._captured)
                raise CannotCheckError("rounding is too coarse to tell right steps from wrong ones")
            attempt = self._attempt(width)
        return dataclasses.replace(attempt, fault=first_fault)

    def trials(self, width: int) -> tuple[Trials, list[int]]:
        """Also the sizes of the steps with drafts that are worth trying."""
        runner, limits = self._runner, self._graphs.limits(width)
        extra = runner.speculative_config.max_num_new_slots_for_drafting * self._requests.most_at_once
        max_tokens = max(runner.max_num_tokens - extra, 1 + self._requests.longest_draft)
        return Trials(self._requests, limits, max_tokens), self._graphs.draft_sizes() or _UNGRAPHED_SIZES

    def _attempt(self, width: int) -> Attempt:
        attempt = Attempt(width)
        counts = sorted({each.num_reqs for each in self._graphs.captured() if each.uniform_token_count == 1})
        planned, sizes = self.trials(width)
        for trial in planned.to_check(counts, sizes):
            fault = self._agreed(self._try(trial, attempt))
            if fault:
                length = trials.longest(trial)
                drafts = f"drafts of up to {length} tokens" if length else "no drafts"
                attempt.fault = f"with {drafts} for {len(trial)} request(s), {fault}"
                attempt.fault_has_drafts = length > 0
                logger.warning("AgSpec: self-check, graphs %s: %s", self._graphs.plan.kind, attempt.fault)
                self._dummy_runner.start_afresh()
                break
        return attempt

    def _try(self, trial: Trial, attempt: Attempt) -> str:
        """A step without drafts follows, which shows a state that was rolled back wrongly."""
        fault = ""
        try:
            self._dummy_runner.prepare({request: 2 + draft.length for request, draft in trial.items()})
            for step in [trial, trials.undrafted(trial)] if trials.longest(trial) else [trial]:
                for row in self._dummy_runner.step(step):
                    fault = fault or self.reference.fault(row)
                    if expected := self.reference.proposal(row):
                        attempt.proposals += len(expected)
                        attempt.same_proposals += sum(
                            map(int.__eq__, expected, self._dummy_runner.proposal(row.request))
                        )
                attempt.steps += 1
                attempt.full_steps += self._graphs.last_mode == CUDAGraphMode.FULL
        except Exception as error:
            if get_world_group().world_size > 1:
                raise  # Other ranks may be waiting in a collective.
            logger.exception("AgSpec: a step of the self-check failed")
            return f"the step raised {type(error).__name__}: {error}"
        return fault

    def _agreed(self, fault: str) -> str:
        return "" if _min_across_ranks(not fault) else fault or "another rank found a fault"
