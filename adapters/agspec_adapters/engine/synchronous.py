"""Gets drafts for an engine that plans a step only when the one before it has ended."""

import time
from collections.abc import Sequence

from agspec_adapters.engine.governor import Governor, Plan
from agspec_adapters.engine.link import Link, Row
from agspec_proto import lane


class Synchronous:
    """After each step, call `step_ended`, then `ask` if that returned true, and `link.collect` before the next step."""

    def __init__(self, link: Link, governor: Governor) -> None:
        self.link = link
        self.governor = governor
        self._plan = Plan.DRAFT
        self._last_end: float | None = None
        self._micros = 0

    def step_ended(self, requests: int, tokens: int, *, is_timed: bool, running: int, draft_share: float = 0) -> bool:
        """Returns whether to ask for drafts for the `running` requests. `is_timed` says that the step only decoded."""
        began = self._last_end
        self._last_end = time.perf_counter()
        self._micros = round(min(self._last_end - began, 60) * 1e6) if began and is_timed else 0
        is_held = self._plan is not Plan.DRAFT
        steps_alone = tokens / max(requests, 1)
        self.governor.step_ended(
            requests, tokens, steps_alone, is_held=is_held, is_timed=is_timed, draft_share=draft_share
        )
        if not running:
            self.skip()
        self._plan = self.governor.plan(running)
        if self._plan is Plan.REST or self.link.is_resting:
            self.link.send(())  # Only the requests that have ended go out.
            return False
        return True

    def ask(self, rows: Sequence[Row], budget: int, requests: int, draft_lens: Sequence[int], context: int) -> None:
        """Sends `rows` to the sidecar. `requests`, `draft_lens` and `context` describe the step that has ended."""
        micros = self._micros if len(rows) == requests else 0
        timing = lane.Timing(micros, len(rows), len(draft_lens), sum(draft_lens), context)
        if self._plan is Plan.DRAFT:
            self.link.send(rows, budget, timing)
        else:
            self.governor.watched(requests, self.link.watch(rows, budget, timing._replace(micros=0)))

    def skip(self) -> None:
        """Keeps the time since the last step out of the next step's timing."""
        self._last_end = None
        self.governor.skip()
