"""Tries steps with drafts at start-up. Until they are right, falls back to simpler graphs, short drafts, or none."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import get_world_group
from vllm.logger import init_logger

from agspec_adapters.vllm.patches.graphs import Graphs, Level
from agspec_adapters.vllm.worker.ranks import holds_on_all_ranks
from agspec_adapters.vllm.worker.self_check import trials
from agspec_adapters.vllm.worker.self_check.dummy_requests import CannotCheckError, DummyRequests
from agspec_adapters.vllm.worker.self_check.dummy_runner import DummyRunner
from agspec_adapters.vllm.worker.self_check.reference import Reference
from agspec_adapters.vllm.worker.self_check.trials import Trial, Trials

logger = init_logger("vllm.agspec")

_LEAST_SAME_PROPOSALS = 0.5  # Rounding changes a few proposed tokens, and a broken graph nearly all.
_UNGRAPHED_SIZES = [2**power for power in range(1, 10)]  # Without graphs, steps of these token counts are tried.


class SelfCheckError(RuntimeError):
    """Steps are wrong even without drafts or graphs, so the engine must not serve."""


@dataclass
class Attempt:
    """One run of all the trials, with one set of CUDA graphs and with drafts of up to `width` tokens."""

    width: int
    fault: str = ""
    """Describes the first wrong step. It is empty if all steps were right."""
    fault_has_drafts: bool = False
    steps: int = 0
    full_steps: int = 0
    """Counts the steps that replayed a full graph."""
    proposals: int = 0
    same_proposals: int = 0
    """Counts the tokens that the model drafter proposed just as it does without graphs."""

    @property
    def has_broken_drafter(self) -> bool:
        return self.same_proposals < _LEAST_SAME_PROPOSALS * self.proposals


class Checker:
    def __init__(self, runner: Any, graphs: Graphs, dummy_runner: DummyRunner, requests: DummyRequests) -> None:
        self._runner = runner
        self._graphs = graphs
        self._dummy_runner = dummy_runner
        self._requests = requests
        self._captured_level = graphs.level
        graphs.use(Level.NONE)
        try:
            self.reference = Reference(dummy_runner, requests)
        finally:
            graphs.use(self._captured_level)

    def step_down_until_right(self, width: int, narrow_width: int) -> Attempt:
        """Returns the attempt that passed, with the first attempt's fault. The graphs stay at the level that passed.

        A width is the longest draft. Each level of graphs gives up more: first the full graphs for steps with drafts,
        then all full graphs, and then the piecewise ones.
        """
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
                graphs.use(self._captured_level)
                raise CannotCheckError("rounding is too coarse to tell right steps from wrong ones")
            attempt = self._attempt(width)
        return dataclasses.replace(attempt, fault=first_fault)

    def trials(self, width: int) -> Trials:
        runner = self._runner
        drafter_slots = runner.speculative_config.max_num_new_slots_for_drafting * self._requests.most_at_once
        max_tokens = max(runner.max_num_tokens - drafter_slots, 1 + self._requests.longest_draft)
        return Trials(self._requests, self._graphs.limits(width), max_tokens)

    def draft_sizes(self) -> list[int]:
        """Returns the token counts at which steps with drafts are worth trying."""
        return self._graphs.draft_sizes() or _UNGRAPHED_SIZES

    def _attempt(self, width: int) -> Attempt:
        attempt = Attempt(width)
        counts = sorted({each.num_reqs for each in self._graphs.captured() if each.uniform_token_count == 1})
        for trial in self.trials(width).to_check(counts, self.draft_sizes()):
            fault = _fault_on_any_rank(self._try(trial, attempt))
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
        """Runs a trial and counts it in `attempt`. Returns the first fault, or "" if there is none."""
        fault = ""
        try:
            # Each request needs enough of its text for the draft, the token before it, and the step that follows.
            self._dummy_runner.prepare({request: 2 + draft.length for request, draft in trial.items()})
            steps = [trial]
            if trials.longest(trial):
                steps.append(trials.undrafted(trial))  # This step shows a state that was rolled back wrongly.
            for step in steps:
                for row in self._dummy_runner.step(step):
                    fault = fault or self.reference.fault(row)
                    if expected := self.reference.proposal(row):
                        pairs = zip(expected, self._dummy_runner.proposal(row.request), strict=False)
                        attempt.proposals += len(expected)
                        attempt.same_proposals += sum(1 for wanted, found in pairs if wanted == found)
                attempt.steps += 1
                if self._graphs.last_mode == CUDAGraphMode.FULL:
                    attempt.full_steps += 1
        except Exception as error:
            if get_world_group().world_size > 1:
                raise  # Other ranks may be waiting in a collective.
            logger.exception("AgSpec: a step of the self-check failed")
            return f"the step raised {type(error).__name__}: {error}"
        return fault


def _fault_on_any_rank(own_fault: str) -> str:
    if holds_on_all_ranks(not own_fault):
        return ""
    return own_fault or "another rank found a fault"
