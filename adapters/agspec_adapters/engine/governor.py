"""Measures by the clock what retrieval gains, and stops it where it loses.

A *hold* is a few steps without retrieval. Holds begin at random tokens, and each shows how long the tokens before it
would have taken. A *pause* is a long hold, which follows a loss. Each load has its own of both.
"""

import functools
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from agspec_proto.lane import Gain

_LOAD_RATIO = 1.25  # Batches that differ by less count as one load.
_TIMED_STEPS, _DRAFTER_TIMED_STEPS = 3, 12  # Of a hold. A model drafter's tokens vary from step to step.
# Tokens from one hold to the next, as a multiple of a hold's. It grows until holds cost this much of the gain.
_FIRST_SPACING, _SPACING_GROWTH, _SETTLED_COST = 8.0, 1.4, 0.008
_GAIN_RATE = 0.2
# In steps gained. Prose between two copies loses a little, and must not use it up.
_FIRST_CREDIT, _MOST_CREDIT, _TRIAL_CREDIT = 16.0, 32.0, 3.0
_TOLERATED_LOSS = 0.005  # Of a step. With a trial after each longest pause, the whole loss stays under 1%.
_MOST_LOSS = 2.0  # In steps, of one step: a single hiccup starts no pause.
_FIRST_PAUSE, _LONGEST_PAUSE = 16, 1024  # In steps. It doubles while trials fail.
_MOST_FRUITLESS = 8  # Held steps in a row that cannot be timed, as beside prompts. Then a hold waits for one that can.
_STALL = 30  # A step that takes this many times as long was stopped, not slow.


@dataclass(slots=True)
class _Tally:
    seconds: float = 0
    tokens: float = 0
    """Of the average request."""
    steps: int = 0

    def add(self, seconds: float, tokens: float) -> None:
        self.seconds, self.tokens, self.steps = self.seconds + seconds, self.tokens + tokens, self.steps + 1


@dataclass(slots=True)
class _Load:
    held: _Tally = field(default_factory=_Tally)
    """The timed steps of the hold that is under way."""
    all_held: _Tally = field(default_factory=_Tally)
    """Each random hold, as its average step."""
    held_s: float = 0
    others: _Tally = field(default_factory=_Tally)
    """Since the last comparison: the time of such steps, and all other steps."""
    steps_to_hold: int = 0
    tokens_to_hold: float = _FIRST_SPACING
    spacing: float = _FIRST_SPACING
    step_s: float = 0
    """Without retrieval, as is the next. Zero until the first hold has ended."""
    token_s: float = 0
    gain: float = 1
    credit: float = _FIRST_CREDIT
    pause: int = _FIRST_PAUSE


class Governor:
    def __init__(self, report: Callable[[Gain], None], *, has_drafter: bool = False, is_on: bool = True) -> None:
        """`report` gets each comparison."""
        self._report, self._is_on = report, is_on
        self._timed_steps = _DRAFTER_TIMED_STEPS if has_drafter else _TIMED_STEPS
        self._chance = random.Random(0)
        self._loads: defaultdict[int, _Load] = defaultdict(_Load)
        self._last_end: float | None = None
        self._was_held = False
        self._fruitless = 0

    def holds(self, requests: int) -> bool:
        """Whether the next step must go without retrieval."""
        return requests > 0 and self._fruitless < _MOST_FRUITLESS and self._load(requests).steps_to_hold > 0

    def skip(self) -> None:
        """The time since the last step is no part of the next."""
        self._last_end = None

    def step_ended(self, requests: int, tokens: int, steps_alone: float, *, is_held: bool, is_timed: bool) -> None:
        """`steps_alone`: how many the engine would have needed without retrieval, at least.

        `is_timed`: it only decoded.
        """
        began, self._last_end = self._last_end, time.perf_counter()
        follows_a_hold, self._was_held = self._was_held, is_held
        self._fruitless += is_held
        if not (requests and self._is_on):
            return
        load = self._load(requests)
        if began is None or not is_timed:
            if is_held and load.steps_to_hold > self._timed_steps:  # Drafts that lose do so beside prompts too.
                load.steps_to_hold, self._fruitless = load.steps_to_hold - 1, 0
            return
        seconds = self._last_end - began
        if load.step_s and seconds > _STALL * load.step_s * steps_alone and not is_held:
            load.credit -= _MOST_LOSS
            return
        if load.steps_to_hold:
            self._fruitless = 0
        if load.steps_to_hold and is_held and follows_a_hold:  # The first after drafts is slower than the rest.
            load.held.add(seconds, tokens / requests)
            load.steps_to_hold -= 1
            if not load.steps_to_hold:
                self._end_hold(load)
            return
        load.others.add(seconds, tokens / requests)
        if not (load.steps_to_hold or is_held):
            self._count_retrieval(load, seconds, tokens / requests, steps_alone)

    def _load(self, requests: int) -> _Load:
        return self._loads[_load_number(requests)]

    def _count_retrieval(self, load: _Load, seconds: float, tokens: float, steps_alone: float) -> None:
        load.tokens_to_hold -= tokens
        if load.step_s:
            gained = max(steps_alone - seconds / load.step_s, -_MOST_LOSS)
            load.credit = min(load.credit + gained + _TOLERATED_LOSS, _MOST_CREDIT)
        if load.credit == _MOST_CREDIT:
            load.pause = _FIRST_PAUSE
        if load.credit <= 0:
            load.steps_to_hold, load.credit = load.pause, _TRIAL_CREDIT
            load.pause = min(2 * load.pause, _LONGEST_PAUSE)
        elif load.tokens_to_hold <= 0:
            load.steps_to_hold = self._timed_steps

    def _end_hold(self, load: _Load) -> None:
        held, load.held = load.held, _Tally()
        earlier = self._timed_steps * bool(load.step_s)  # All earlier holds count as one more.
        load.step_s = (earlier * load.step_s + held.seconds) / (earlier + held.steps)
        load.held_s += held.seconds
        token_s, is_random = held.seconds / held.tokens, load.tokens_to_hold <= 0
        if load.token_s:
            # A pause began where drafts lost, so its pace need not be that of the other tokens.
            pace = (token_s + load.token_s) / 2 if is_random else load.token_s
            self._compare(load, pace, abs(token_s - load.token_s) / math.sqrt(2))
        if not is_random:
            return
        # From slow means: were the next stretch longer after a quick hold, that hold would count for too much.
        load.all_held.add(held.seconds / held.steps, held.tokens / held.steps)
        hold_tokens = (self._timed_steps + 2) * load.all_held.tokens / load.all_held.steps  # Two more go untimed.
        # Holding a fraction of the tokens costs that fraction of the gain, times the speed-up.
        load.token_s, load.spacing = token_s, min(load.spacing * _SPACING_GROWTH, max(load.gain, 1) / _SETTLED_COST)
        load.tokens_to_hold = hold_tokens * load.spacing * self._chance.uniform(0.5, 1.5)

    def _compare(self, load: _Load, token_s: float, error_s: float) -> None:
        others = load.others
        seconds, alone = load.held_s + others.seconds, load.held_s + others.tokens * token_s
        self._report(Gain.of(seconds, alone, others.tokens * error_s))
        load.others, load.held_s, load.gain = _Tally(), 0, load.gain + _GAIN_RATE * (alone / seconds - load.gain)


@functools.cache
def _load_number(requests: int) -> int:
    return round(math.log(requests, _LOAD_RATIO))
