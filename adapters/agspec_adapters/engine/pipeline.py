"""Drafts for an engine that launches a step while the one before it still runs.

A draft follows from the last step's tokens, so asking for one means waiting for that step to end, and the device
then idles while the next is prepared. The governor decides when that is worth it. In any other step nothing waits, and
a model drafter's tokens stay on the device and are verified as they are.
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
"""Waits for a step to end, and gives each request's new tokens."""
Proposals = Callable[[], Mapping[str, list[int]]]
"""Waits for the model drafter, and gives its tokens for each request that has room."""


@dataclass(slots=True)
class _Request:
    tokens: list[int]
    stop_tokens: Collection[int]
    max_len: int
    first_step: int  # An earlier step's tokens under the same key are another request's.
    verified_len: int = 0
    proposal: Sequence[int] | None = None  # Of the step in flight, if its draft came through here.


@dataclass(slots=True)
class _Step:
    number: int
    output: Output
    is_timed: bool
    is_held: bool


@dataclass(slots=True)
class _Progress:
    """What the steps that were just read have done."""

    keys: dict[str, None] = field(default_factory=dict)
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
        self._steps_ahead = steps_ahead
        self._requests: dict[str, _Request] = {}
        self._in_flight: deque[_Step] = deque()
        self._launches = 0
        self._progress = _Progress()
        self._draft_lens: list[int] = []  # Of the last step that was waited for.
        self._waited_until: float | None = None

    def add(self, key: str, tags: Tags, tokens: Sequence[int], stop_tokens: Collection[int], max_len: int) -> None:
        """Also for a request that comes back after preemption. `max_len` counts the prompt."""
        if key in self._requests:
            self.drain()
            if key in self._requests and self._requests[key].tokens == list(tokens):
                return
            self._end(key)
        self._requests[key] = request = _Request(list(tokens), stop_tokens, max_len, self._launches)
        self.link.add(key, tags, request.tokens)

    def remove(self, keys: Iterable[str]) -> None:
        self._read(keep=self._steps_ahead)
        for key in keys:
            self._end(key)

    def launched(self, output: Output, *, is_timed: bool) -> None:
        """`is_timed`: the step only decodes, so its time says what a draft costs."""
        self._in_flight.append(_Step(self._launches, output, is_timed, self._is_held))
        self._launches += 1

    def drafts(
        self, room: Mapping[str, int], proposals: Proposals = dict, *, budget: int = 0
    ) -> dict[str, list[int]] | None:
        """For the step about to be launched, which has `room` for that many drafted tokens of each request, and a
        `budget` for them all, unless that is zero.

        None: it has not waited, so the step gets what the engine has without AgSpec.
        """
        plan = self.governor.plan(len(room))
        self._is_held = plan is not Plan.DRAFT
        if plan is Plan.DRAFT and any(room.values()) and self.link.can_ask:
            return self._wait_and_ask(room, proposals, budget)
        self._read(keep=self._steps_ahead)
        if plan is Plan.REST or self.link.is_resting:
            self.link.send(())  # Only the requests that have ended go out. The other tokens follow later.
        else:
            rows, timing = self._news(room, {}, micros=0)
            self.governor.watched(len(room), self.link.watch(rows, budget, timing))
        self._waited_until = None
        return None

    def drain(self) -> None:
        """For an engine that has nothing to launch, and so would never get to its last steps' tokens."""
        self._read(keep=0)

    def skip(self) -> None:
        """The time since the last step is no part of the next."""
        self._waited_until = None
        self.governor.skip()

    def reshaped(self, drafts: Mapping[str, Sequence[int]]) -> None:
        """The engine has cut or padded the last drafts to these."""
        self._draft_lens = list(map(len, drafts.values()))
        for key, request in self._requests.items():
            request.verified_len = min(request.verified_len, len(drafts.get(key, ())))

    def _wait_and_ask(self, room: Mapping[str, int], proposals: Proposals, budget: int) -> dict[str, list[int]]:
        self.drain()
        proposed, now = proposals(), time.perf_counter()
        rows, timing = self._news(room, proposed, self._micros_until(now))
        self.link.send(rows, budget, timing)
        answers = self.link.collect()
        drafts = {key: draft for key, draft in proposed.items() if draft} | answers
        for key in drafts.keys() & self._requests.keys():
            request = self._requests[key]
            request.verified_len = len(answers.get(key, ()))
            request.proposal = proposed.get(key, ())
        self._draft_lens, self._waited_until = list(map(len, drafts.values())), now
        return drafts

    def _news(
        self, room: Mapping[str, int], proposed: Mapping[str, list[int]], micros: int
    ) -> tuple[list[Row], lane.Timing]:
        """Describes the steps that have been read since the last call."""
        progress, self._progress = self._progress, _Progress()
        rows = [
            self._row(key, room.get(key, 0), proposed.get(key, ())) for key in progress.keys if key in self._requests
        ]
        return rows, self._timing(micros, rows) if progress.are_timed else lane.NO_TIMING

    def _row(self, key: str, room: int, proposal: Sequence[int]) -> Row:
        request = self._requests[key]
        verified_len, request.verified_len = request.verified_len, 0
        return Row(key, verified_len, min(room, request.max_len - len(request.tokens) - 1), proposal)

    def _end(self, key: str) -> None:
        if request := self._requests.pop(key, None):
            self.link.end(key, request.verified_len)

    def _read(self, keep: int) -> None:
        """Takes the tokens of all but the last `keep` steps. The engine has waited for those before them anyway."""
        while len(self._in_flight) > keep:
            step = self._in_flight.popleft()
            self._progress.are_timed.append(step.is_timed)
            written = {key: tokens for key, tokens in step.output() if tokens}
            tokens, steps_alone = sum(map(len, written.values())), 1.0
            if tokens > len(written):
                steps_alone = sum(map(self._steps_alone, written, written.values())) / len(written)
            self.governor.step_ended(len(written), tokens, steps_alone, is_held=step.is_held, is_timed=step.is_timed)
            for key, new_tokens in written.items():
                self._append(key, new_tokens, step)

    def _steps_alone(self, key: str, tokens: list[int]) -> float:
        """At least: beyond its proposal, a model drafter is taken to get its whole depth right at each step."""
        if len(tokens) == 1 or key not in self._requests or (proposal := self._requests[key].proposal) is None:
            return 1
        return 1 + max(0, len(tokens) - 1 - common_prefix(proposal, tokens)) / (1 + len(proposal))

    def _append(self, key: str, tokens: list[int], step: _Step) -> None:
        request = self._requests.get(key)
        if request is None or step.number < request.first_step:
            return
        if self._has_drafter:
            # A proposal that did not come through here was verified as it was, so all accepted tokens are its own.
            accepted = tokens[:-1]
            proposed = accepted if request.proposal is None else request.proposal
            self.link.drafter_accepted_tokens += common_prefix(proposed, accepted)
        request.proposal = None
        self._progress.keys[key] = None
        for token in tokens:
            request.tokens.append(token)
            # The engine learns of the end a step later, and what it writes meanwhile is no part of the reply.
            if token in request.stop_tokens or len(request.tokens) >= request.max_len:
                self._end(key)
                break

    def _micros_until(self, now: float) -> int:
        """Zero unless one step lies between two waits, and all its requests go on."""
        are_timed, keys = self._progress.are_timed, self._progress.keys
        if self._waited_until and are_timed == [True] and keys.keys() <= self._requests.keys():
            return round(min(now - self._waited_until, 60) * 1e6)
        return 0

    def _timing(self, micros: int, rows: Sequence[Row]) -> lane.Timing:
        verified = list(filter(None, self._draft_lens)) if self._waited_until else []
        context_tokens = sum(len(self._requests[row.key].tokens) for row in rows)
        return lane.Timing(micros, len(rows), len(verified), sum(verified), context_tokens)
