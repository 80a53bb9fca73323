"""Gets drafts for an engine that launches a step while the one before it still runs.

A draft follows from the last step's tokens, so asking for one means waiting for that step to end, and the device
then idles while the next is prepared. The governor decides from step times when that is worth it. In any other step
nothing waits, and the tokens of vLLM's own model drafter, its proposals, stay on the device and are verified unchanged.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from agspec_adapters.engine.governor import Governor, Plan
from agspec_adapters.engine.link import Link, Row, common_prefix
from agspec_proto import lane
from agspec_proto.tags import Tags

Output = Callable[[], Iterable[tuple[str, list[int]]]]
"""The function waits for a step to end, and returns each request's key and new tokens."""
Proposals = Callable[[], Mapping[str, list[int]]]
"""The function waits for the model drafter, and returns its tokens for each request that has room."""
_Drafts = Mapping[str, Sequence[int]]
_Written = dict[str, list[int]]


@dataclass(slots=True)
class _Request:
    tokens: list[int]
    stop_tokens: frozenset[int]
    max_len: int
    first_step: int  # An earlier step's tokens under the same key are another request's.
    verified_len: int = 0  # The engine has verified this many of the sidecar's tokens since the last report.


@dataclass(slots=True)
class _LaunchedStep:
    number: int
    output: Output
    is_timed: bool
    is_held: bool
    """If true, the governor chose to run the step without the sidecar's drafts."""
    draft_share: float
    drafts: _Drafts
    """The engine runs these drafts, which it may have cut or padded."""
    answers: _Drafts
    """The sidecar sent these drafts."""
    proposals: _Drafts
    has_waited: bool
    """If false, the model drafter's tokens stayed on the device, and so `proposals` is empty."""


@dataclass(slots=True)
class _Progress:
    """Describes the steps that have been read, but not yet sent to the sidecar."""

    keys: dict[str, None] = field(default_factory=dict)
    """The requests that wrote tokens form this ordered set."""
    are_timed: list[bool] = field(default_factory=list)


class Pipeline:
    def __init__(
        self,
        link: Link,
        *,
        steps_ahead: int = 1,
        has_drafter: bool = False,
        governor: Governor | None = None,
    ) -> None:
        self.link = link
        self.governor = governor or Governor(link.gains.append, has_drafter=has_drafter)
        self._is_held = False
        self._has_drafter = has_drafter
        self._steps_ahead = steps_ahead  # This many earlier steps may still run when the engine launches one.
        self._requests: dict[str, _Request] = {}
        self._in_flight: deque[_LaunchedStep] = deque()
        self._launches = 0
        self._progress = _Progress()
        # These four fields describe the step that is about to be launched, as in `_LaunchedStep`.
        self._drafts: _Drafts = {}
        self._answers: _Drafts = {}
        self._proposals: _Drafts = {}
        self._has_waited = False
        self._last_draft_lens: list[int] = []
        self._waited_until: float | None = None

    def add(self, key: str, tags: Tags, tokens: Sequence[int], stop_tokens: Collection[int], max_len: int) -> None:
        """Tracks a new request, or one that comes back after preemption. `max_len` counts the prompt."""
        if key in self._requests:
            self.drain()
            if key in self._requests and self._requests[key].tokens == list(tokens):
                return
            self._end(key)
        request = _Request(list(tokens), frozenset(stop_tokens), max_len, self._launches)
        self._requests[key] = request
        self.link.add(key, tags, request.tokens)

    def remove(self, keys: Iterable[str]) -> None:
        self._read(keep=self._steps_ahead)
        for key in keys:
            self._end(key)

    def launched(self, output: Output, *, is_timed: bool, draft_share: float = 0) -> None:
        """`is_timed` says that the step only decodes. `draft_share` is the fraction of its tokens that are drafted."""
        step = _LaunchedStep(
            self._launches,
            output,
            is_timed,
            self._is_held,
            draft_share,
            self._drafts,
            self._answers,
            self._proposals,
            self._has_waited,
        )
        self._in_flight.append(step)
        self._last_draft_lens = [len(draft) for draft in self._drafts.values() if draft]
        self._launches += 1

    def drafts(
        self, room: Mapping[str, int], proposals: Proposals = dict, *, budget: int = 0
    ) -> dict[str, list[int]] | None:
        """Returns the next step's drafts, or None if the step is not to wait and runs as it would without AgSpec.

        `room` limits the drafted tokens of each request, and `budget` those of all requests, unless it is zero.
        """
        if not self._in_flight:  # The engine has been idle.
            self.governor.skip()
        self.governor.step_began()
        plan = self.governor.plan(len(room))
        self._is_held = plan is not Plan.DRAFT
        if plan is Plan.DRAFT and any(room.values()) and self.link.can_ask:
            return self._wait_and_ask(room, proposals, budget)
        self._read(keep=self._steps_ahead)
        if plan is Plan.REST or self.link.is_resting:
            self.link.send(())  # Only the requests that have ended go out. The other tokens follow later.
        else:
            rows, timing = self._take_progress(room, {}, micros=0)
            self.governor.watched(len(room), self.link.watch(rows, budget, timing))
        self._waited_until = None
        self._has_waited = False
        self._drafts = self._answers = self._proposals = {}
        return None

    def drain(self) -> None:
        """Reads every step in flight. An engine with nothing to launch would otherwise never read its last tokens."""
        self._read(keep=0)

    def skip(self) -> None:
        """Keeps the time since the last step out of the next step's timing."""
        self._waited_until = None
        self.governor.skip()

    def reshaped(self, drafts: _Drafts) -> None:
        """Records that the engine has cut or padded the next step's drafts, and will run `drafts`."""
        self._drafts = drafts

    def _wait_and_ask(self, room: Mapping[str, int], proposals: Proposals, budget: int) -> dict[str, list[int]]:
        """Returns the drafts. The device idles until the next launch, so bookkeeping runs while the sidecar works."""
        self._read(keep=1)
        last_step = None
        written: _Written = {}
        if self._in_flight:
            last_step = self._in_flight.popleft()
            written = self._take_tokens(last_step)
        proposed = proposals()
        now = time.perf_counter()
        rows, timing = self._take_progress(room, proposed, self._micros_until(now))
        self.link.send(rows, budget, timing)
        if last_step:
            self._count(last_step, written)
        self._waited_until = now
        self._has_waited = True
        self._proposals = proposed
        drafts = self.link.collect()
        self._answers = drafts
        if proposed:
            drafts = {key: draft for key, draft in proposed.items() if draft} | drafts
        self._drafts = drafts
        return drafts

    def _take_progress(
        self, room: Mapping[str, int], proposed: Mapping[str, list[int]], micros: int
    ) -> tuple[list[Row], lane.Timing]:
        """Returns the rows and the timing of the steps that have been read since the last call."""
        progress = self._progress
        self._progress = _Progress()
        rows: list[Row] = []
        context_tokens = 0
        for key in progress.keys:
            if request := self._requests.get(key):
                length = len(request.tokens)
                max_draft_len = min(room.get(key, 0), request.max_len - length - 1)
                rows.append(Row(key, request.verified_len, max_draft_len, proposed.get(key, ())))
                request.verified_len = 0
                context_tokens += length
        if not progress.are_timed:
            return rows, lane.NO_TIMING
        verified = self._last_draft_lens if self._waited_until else []
        return rows, lane.Timing(micros, len(rows), len(verified), sum(verified), context_tokens)

    def _end(self, key: str) -> None:
        if request := self._requests.pop(key, None):
            self.link.end(key, request.verified_len)

    def _read(self, keep: int) -> None:
        """Takes the tokens of all but the last `keep` steps. The engine has waited for the older steps anyway."""
        while len(self._in_flight) > keep:
            step = self._in_flight.popleft()
            self._count(step, self._take_tokens(step))

    def _take_tokens(self, step: _LaunchedStep) -> _Written:
        """Waits for the step to end, appends its tokens to the requests, and returns those tokens."""
        written = {key: tokens for key, tokens in step.output() if tokens}
        self._progress.are_timed.append(step.is_timed)
        for key, tokens in written.items():
            request = self._requests.get(key)
            if request is None or step.number < request.first_step:
                continue
            self._progress.keys[key] = None
            request.verified_len += min(len(step.answers.get(key, ())), len(step.drafts.get(key, ())))
            if self._has_drafter:
                # Without a wait, the proposal was verified as it was, so all accepted tokens are the model drafter's.
                proposal = step.proposals.get(key, ()) if step.has_waited else tokens
                self.link.drafter_accepted_tokens += common_prefix(proposal, tokens[:-1])
            if len(request.tokens) + len(tokens) < request.max_len and request.stop_tokens.isdisjoint(tokens):
                request.tokens += tokens
                continue
            # The engine learns of the end a step later, and what it writes meanwhile is no part of the reply.
            for token in tokens:
                request.tokens.append(token)
                if token in request.stop_tokens or len(request.tokens) >= request.max_len:
                    break
            self._end(key)
        return written

    def _count(self, step: _LaunchedStep, written: _Written) -> None:
        """Tells the governor what a step has gained."""
        tokens = sum(map(len, written.values()))
        steps_alone = 1.0
        if step.has_waited and tokens > len(written):
            each_alone = (_steps_alone(each, step.proposals.get(key, ())) for key, each in written.items())
            steps_alone = sum(each_alone) / len(written)
        self.governor.step_ended(
            len(written),
            tokens,
            steps_alone,
            is_held=step.is_held,
            is_timed=step.is_timed,
            draft_share=step.draft_share,
        )

    def _micros_until(self, now: float) -> int:
        """Returns the time since the last wait, or zero unless just one timed step ran and all its requests go on."""
        progress = self._progress
        if self._waited_until and progress.are_timed == [True] and progress.keys.keys() <= self._requests.keys():
            return round(min(now - self._waited_until, 60) * 1e6)
        return 0


def _steps_alone(tokens: list[int], proposal: Sequence[int]) -> float:
    """Returns a lower bound on the steps that `tokens` would have taken without the sidecar's drafts.

    Beyond its proposal, a model drafter is taken to get as many tokens right at each step as it proposed.
    """
    if not proposal:
        return len(tokens)
    return 1 + max(0, len(tokens) - 1 - common_prefix(proposal, tokens)) / (1 + len(proposal))
