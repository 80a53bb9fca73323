"""Finds the most that works: all graphs, simpler ones, a narrower width, or at last no drafts."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import get_world_group
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import _min_across_ranks

from agspec_adapters.vllm.worker.graphs import Graphs, Level
from agspec_adapters.vllm.worker.self_check import trials
from agspec_adapters.vllm.worker.self_check.reference import Reference
from agspec_adapters.vllm.worker.self_check.rehearsal import Rehearsal
from agspec_adapters.vllm.worker.self_check.seats import CannotCheckError, Seats
from agspec_adapters.vllm.worker.self_check.trials import Trial, Trials

logger = init_logger("vllm.agspec")

_NOTHING_WORKS = -1
_LEAST_SAME_PROPOSALS = 0.5  # Rounding changes a few, and a broken graph nearly all.
_UNGRAPHED_SIZES = [2**power for power in range(1, 10)]


class SelfCheckError(RuntimeError):
    """This engine must not serve."""


@dataclass
class Attempt:
    """With one level of graphs."""

    level: Level
    width: int
    fault: str = ""
    """The first that was found."""
    steps: int = 0
    full_steps: int = 0
    """Those that replayed a full graph."""
    proposals: int = 0
    same_proposals: int = 0

    @property
    def has_broken_drafter(self) -> bool:
        return self.same_proposals < _LEAST_SAME_PROPOSALS * self.proposals


class Ladder:
    def __init__(self, runner: Any, graphs: Graphs, rehearsal: Rehearsal, seats: Seats) -> None:
        self._runner, self._graphs, self._rehearsal, self._seats = runner, graphs, rehearsal, seats
        self._captured = graphs.level
        graphs.use(Level.NONE)
        try:
            self.reference = Reference(rehearsal, seats)
        finally:
            graphs.use(self._captured)

    def climb_down(self, width: int) -> Attempt:
        """Leaves the graphs at the level that it chose. The fault is the one that made it step down first."""
        attempts: list[Attempt] = []
        for level in list(Level)[self._captured :]:
            # Without its graphs for steps with no draft, the engine would be slower than plain decoding.
            if level > Level.UNDRAFTED and any(each.width > _NOTHING_WORKS for each in attempts):
                break
            self._graphs.use(level)
            attempts.append(self._attempt(Attempt(level, width)))
            if attempts[-1].width == width or not self._graphs.captured():
                break
        best = max(attempts, key=lambda each: each.width)
        if best.width == _NOTHING_WORKS and not self.reference.is_conclusive:
            self._graphs.use(self._captured)
            raise CannotCheckError("rounding is too coarse to tell right steps from wrong ones")
        if best.width == _NOTHING_WORKS:
            raise SelfCheckError(f"AgSpec's self-check failed even without drafts or graphs: {attempts[-1].fault}")
        self._graphs.use(best.level)
        return dataclasses.replace(best, fault=attempts[0].fault)

    def trials(self, width: int) -> tuple[Trials, list[int]]:
        """Also the sizes of the steps with drafts that are worth trying."""
        runner, shapes = self._runner, self._graphs.shapes(width)
        extra = runner.speculative_config.max_num_new_slots_for_drafting * self._seats.most_at_once
        max_tokens = max(runner.max_num_tokens - extra, 1 + self._seats.longest_draft)
        return Trials(self._seats, shapes, max_tokens), self._graphs.draft_sizes() or _UNGRAPHED_SIZES

    def _attempt(self, attempt: Attempt) -> Attempt:
        passed: list[Trial] = []
        counts = sorted({each.num_reqs for each in self._graphs.captured() if each.uniform_token_count == 1})
        while attempt.width > _NOTHING_WORKS:
            planned, sizes = self.trials(attempt.width)
            for trial in planned.to_check(counts, sizes):
                if trial not in passed and (fault := self._agreed(self._try(trial, attempt))):
                    length = trials.longest(trial)
                    drafts = f"drafts of up to {length} tokens" if length else "no drafts"
                    fault = f"with {drafts} for {len(trial)} request(s), {fault}"
                    logger.warning("AgSpec: self-check, graphs %s: %s", self._graphs.plan.kind, fault)
                    attempt.fault = attempt.fault or fault
                    attempt.width = max(self._graphs.shapes(length - 1).uniform_lens or [length - 1])
                    self._rehearsal.start_afresh()
                    break
                passed.append(trial)
            else:
                break
        return attempt

    def _try(self, trial: Trial, attempt: Attempt) -> str:
        """A step without drafts follows, which shows a state that was rolled back wrongly."""
        fault = ""
        try:
            self._rehearsal.prepare({seat: 2 + draft.length for seat, draft in trial.items()})
            for step in [trial, trials.undrafted(trial)] if trials.longest(trial) else [trial]:
                for row in self._rehearsal.step(step):
                    fault = fault or self.reference.fault(row)
                    if expected := self.reference.proposal(row):
                        attempt.proposals += len(expected)
                        attempt.same_proposals += sum(map(int.__eq__, expected, self._rehearsal.proposal(row.seat)))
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
