"""Decides at each step whether to ask for drafts, and measures by the clock what they gain.

Each batch size is in one of three states:

    DRAFTING  Every step waits for its drafts and runs them.
    HOLDING   A few steps run without drafts, from a random token on. Their pace is the baseline.
    PAUSED    Drafts have lost time, or gained nothing for a while, so many steps run without them. The sidecar is
              still asked now and then, with no wait, and the pause ends early if its answers would have paid.

Retrieval is AgSpec's drafting, as opposed to that of a model drafter such as EAGLE. A name with `alone` in it says what
the engine would have needed without retrieval. A step is held if it runs without retrieval by plan, as in a pause too.
"""

import enum
import functools
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from agspec_proto.lane import Gain

_LOAD_RATIO = 1.25  # Batch sizes that differ by less than this ratio count as one load.
_STALL = 30  # A step that takes this many times its usual time was stopped, not slow.

_HOLD_STEPS = 3
_HOLD_STEPS_WITH_DRAFTER = 12  # A model drafter's tokens vary from step to step.
_MOST_UNTIMED_STEPS = 8  # Steps beside prompts cannot be timed. After this many, a hold waits for a timed step.
# The spacing is the tokens between two holds, divided by one hold's. It grows until holds cost little of the gain.
_FIRST_SPACING = 8.0
_SPACING_GROWTH = 1.4
_SETTLED_COST = 0.008  # At the widest spacing, holds cost about this fraction of the gain.
_GAIN_RATE = 0.2  # The newest comparison has this weight in the moving average of the speed-up.

# Credit is counted in steps gained, and drafts pause at zero. Prose between two copied passages must not use it up.
_FIRST_CREDIT = 16.0
_MOST_CREDIT = 32.0
_TRIAL_CREDIT = 3.0  # After a pause, drafts get a trial with at least this much credit.
# A loss of this fraction of a step is free. With a trial after each longest pause, the whole loss stays under 1%.
_TOLERATED_LOSS = 0.005
_MOST_LOSS = 2.0  # One step can lose no more credit than this, so a single hiccup starts no pause.
_MOST_STEPS_WITHOUT_GAIN = 192  # Asking in vain costs less than the clock's noise, so such steps are counted.

# A pause is counted in steps, and doubles while the trials of drafts between pauses fail.
_FIRST_PAUSE = 16
_LONGEST_PAUSE = 1024
_WATCHES_PER_PAUSE = 32
_LONGEST_WATCH_PERIOD = 8  # A pause asks the sidecar at least once in this many steps.
_TRIAL_STEPS = 10  # A pause ends when the answers that it watched would have paid for this many steps with drafts.
_LEAST_COMPARED_STEPS = 256  # Pauses bring no new baseline, so short ones wait for the next hold to be compared.
_COST_RATE = 0.2  # The newest step has this weight in the moving average `drafted_cost`.


class Plan(enum.Enum):
    """A plan says what the engine does for the next step."""

    DRAFT = enum.auto()
    """The engine waits for drafts and runs them."""
    WATCH = enum.auto()
    """The engine sends its new tokens, but neither waits for the answer nor runs it."""
    REST = enum.auto()
    """The engine keeps its new tokens, and sends them in a later step."""


class _State(enum.Enum):
    DRAFTING = enum.auto()
    HOLDING = enum.auto()
    PAUSED = enum.auto()


@dataclass(slots=True)
class _Tally:
    seconds: float = 0
    tokens: float = 0
    """Tokens are counted for the average request, not for the whole batch."""
    steps: int = 0

    def add(self, seconds: float, tokens: float) -> None:
        self.seconds += seconds
        self.tokens += tokens
        self.steps += 1


@dataclass(slots=True)
class _PromptSteps:
    """Sums up the steps that read a prompt since the last comparison, and bounds what their drafts changed."""

    seconds: float = 0
    most_saved_s: float = 0
    most_lost_s: float = 0


@dataclass(slots=True)
class _Load:
    """Holds the state and the timings of one range of batch sizes."""

    state: _State = _State.DRAFTING
    steps_left: int = 0
    """The hold or pause ends after this many more steps."""
    held: _Tally = field(default_factory=_Tally)
    """This tally has the timed steps of the hold or pause that is under way."""
    all_holds: _Tally = field(default_factory=_Tally)
    """Each hold so far adds its average step to this tally."""
    held_s: float = 0
    """Held steps have taken this long since the last comparison."""
    others: _Tally = field(default_factory=_Tally)
    """This tally has the timed steps since the last comparison that `held_s` leaves out."""
    tokens_to_hold: float = _FIRST_SPACING
    spacing: float = _FIRST_SPACING
    step_s: float = 0
    """`step_s` and `token_s` are times without retrieval. Both are zero until the first hold has ended."""
    token_s: float = 0
    gain: float = 1  # This is the recent speed-up, as a ratio.
    credit: float = _FIRST_CREDIT
    steps_without_gain: int = 0
    drafted_cost: float = 1
    """A recent step with retrieval has taken as long as this many steps without."""
    next_pause: int = _FIRST_PAUSE
    watch_period: int = 1
    missed_gain: float = 0
    """The answers that the current pause has watched would have gained this many steps."""


class Governor:
    def __init__(self, report: Callable[[Gain], None], *, has_drafter: bool = False, is_on: bool = True) -> None:
        """`report` gets each comparison of steps with and without drafts."""
        self._report = report
        self._is_on = is_on
        self._hold_steps = _HOLD_STEPS_WITH_DRAFTER if has_drafter else _HOLD_STEPS
        self._random = random.Random(0)
        self._loads: defaultdict[int, _Load] = defaultdict(_Load)
        self._last_end: float | None = None
        self._last_plan = Plan.DRAFT
        self._last_tokens = 1.0
        self._follows_skip = False
        self._prompt_steps = _PromptSteps()
        self._was_held = False
        self._untimed_steps = 0
        self._unwatched_steps = 0

    def plan(self, requests: int) -> Plan:
        """Returns the plan for the next step. Call this method exactly once for each step."""
        self._last_plan = self._choose(requests)
        self._unwatched_steps = self._unwatched_steps + 1 if self._last_plan is Plan.REST else 0
        return self._last_plan

    def watched(self, requests: int, right_tokens: float) -> None:
        """Ends a pause once drafts would have paid. The average request wrote `right_tokens` of its unused draft."""
        if not requests or self._load(requests).state is not _State.PAUSED:
            return
        load = self._load(requests)
        steps_alone = (1 + right_tokens) / self._last_tokens
        extra_cost = max(load.drafted_cost - 1, 0)
        load.missed_gain = max(load.missed_gain + steps_alone - 1 - extra_cost, 0)
        if load.missed_gain > _TRIAL_STEPS * extra_cost:
            load.steps_without_gain = 0
            self._resume(load)

    def skip(self) -> None:
        """Keeps the time since the last step out of the next step's timing."""
        self._last_end = None

    def step_began(self) -> None:
        """Starts the clock after `skip`. Without this call, the first step after `skip` is left out of the gain."""
        if self._last_end is None:
            self._last_end = time.perf_counter()
            self._follows_skip = True

    def step_ended(
        self, requests: int, tokens: int, steps_alone: float, *, is_held: bool, is_timed: bool, draft_share: float = 0
    ) -> None:
        """Records a step in which `requests` requests wrote `tokens` tokens in all.

        `steps_alone` is how many steps the engine would have needed without retrieval, at least.
        `is_held` says that the step ran without our drafts by plan, and `is_timed` that the step only decoded.
        `draft_share` is the fraction of the step's tokens that were drafted.
        """
        began = self._last_end
        follows_held_step = self._was_held
        self._last_end = time.perf_counter()
        self._was_held = is_held
        if is_held:
            self._untimed_steps += 1
        if began is not None and not is_timed and self._is_on:
            self._count_prompt_step(requests, self._last_end - began, steps_alone, 0 if is_held else draft_share)
        if self._follows_skip:
            began = None  # The first step after `skip` finds the caches cold, so it says nothing of the pace.
            self._follows_skip = False
        if not (requests and self._is_on):
            return

        tokens_each = tokens / requests
        self._last_tokens = max(tokens_each, 1)
        load = self._load(requests)
        # A step without a usable time still shortens a pause, but the last steps are kept for timing the baseline.
        has_steps_to_spare = load.steps_left > self._hold_steps
        if began is None or not is_timed:
            if is_held and has_steps_to_spare:  # Drafts that lose do so beside prompts too.
                load.steps_left -= 1
                self._untimed_steps = 0
            return

        seconds = self._last_end - began
        if load.step_s and seconds > _STALL * load.step_s * steps_alone:
            if not is_held:
                load.credit -= _MOST_LOSS
                return
            if has_steps_to_spare:
                load.steps_left -= 1
                return

        if load.state is not _State.DRAFTING:
            self._untimed_steps = 0
            if is_held and follows_held_step:  # The first step after drafts is slower than the rest.
                self._count_held(load, seconds, tokens_each)
                return
        load.others.add(seconds, tokens_each)
        if load.state is _State.DRAFTING and not is_held:
            self._count_drafted(load, seconds, tokens_each, steps_alone)

    def _choose(self, requests: int) -> Plan:
        if not requests or self._untimed_steps >= _MOST_UNTIMED_STEPS:
            return Plan.DRAFT
        load = self._load(requests)
        if load.state is _State.DRAFTING:
            return Plan.DRAFT
        if self._last_plan is Plan.DRAFT:  # The sidecar must learn what became of its last drafts.
            return Plan.WATCH
        if load.state is _State.PAUSED and self._unwatched_steps + 1 >= load.watch_period:
            return Plan.WATCH
        return Plan.REST

    def _load(self, requests: int) -> _Load:
        return self._loads[_load_number(requests)]

    def _count_prompt_step(self, requests: int, seconds: float, steps_alone: float, draft_share: float) -> None:
        """Records only bounds, as the steps that accepted tokens save may have run anyway for another prompt."""
        step_s = self._load(requests).step_s if requests else 0
        self._prompt_steps.seconds += seconds
        self._prompt_steps.most_saved_s += max(steps_alone - 1, 0) * (step_s or seconds)
        self._prompt_steps.most_lost_s += draft_share * seconds

    def _count_drafted(self, load: _Load, seconds: float, tokens: float, steps_alone: float) -> None:
        load.tokens_to_hold -= tokens
        if load.step_s:
            gained = max(steps_alone - seconds / load.step_s, -_MOST_LOSS)
            load.credit = min(load.credit + gained + _TOLERATED_LOSS, _MOST_CREDIT)
            load.drafted_cost += _COST_RATE * (steps_alone - gained - load.drafted_cost)
        load.steps_without_gain += 1
        if steps_alone > 1:
            load.steps_without_gain = 0
            if load.credit == _MOST_CREDIT:
                load.next_pause = _FIRST_PAUSE
        if load.credit <= 0 or load.steps_without_gain >= _MOST_STEPS_WITHOUT_GAIN:
            self._pause(load)
        elif load.tokens_to_hold <= 0:
            load.state = _State.HOLDING
            load.steps_left = self._hold_steps

    def _pause(self, load: _Load) -> None:
        load.state = _State.PAUSED
        load.steps_left = load.next_pause
        load.watch_period = min(load.next_pause // _WATCHES_PER_PAUSE, _LONGEST_WATCH_PERIOD)
        load.next_pause = min(2 * load.next_pause, _LONGEST_PAUSE)
        load.credit = max(load.credit, _TRIAL_CREDIT)
        load.missed_gain = 0

    def _count_held(self, load: _Load, seconds: float, tokens: float) -> None:
        load.held.add(seconds, tokens)
        load.steps_left -= 1
        if not load.steps_left:
            self._resume(load)

    def _resume(self, load: _Load) -> None:
        if load.held.steps:
            self._learn_pace(load)
        load.state = _State.DRAFTING
        load.steps_left = 0
        load.held = _Tally()

    def _learn_pace(self, load: _Load) -> None:
        held = load.held
        earlier_steps = self._hold_steps if load.step_s else 0  # All earlier holds count as one more.
        load.step_s = (earlier_steps * load.step_s + held.seconds) / (earlier_steps + held.steps)
        load.held_s += held.seconds
        token_s = held.seconds / held.tokens
        is_hold = load.state is _State.HOLDING
        if load.token_s and (is_hold or load.held_s > _LEAST_COMPARED_STEPS * load.step_s):
            # A hold begins at a random token. A pause begins where drafts lost, so its pace need not be typical.
            pace = (token_s + load.token_s) / 2 if is_hold else load.token_s
            error_s = abs(token_s - load.token_s) / math.sqrt(2)
            self._compare(load, pace, error_s)
        if is_hold:
            load.token_s = token_s
            self._schedule_hold(load)

    def _schedule_hold(self, load: _Load) -> None:
        # The distance to the next hold follows means over all holds. Were the distance longer after a quick hold, that
        # hold would count for too much.
        load.all_holds.add(load.held.seconds / load.held.steps, load.held.tokens / load.held.steps)
        hold_steps = self._hold_steps + 2  # A hold also costs two steps that go untimed.
        hold_tokens = hold_steps * load.all_holds.tokens / load.all_holds.steps
        # Holding a fraction of the tokens costs that fraction of the gain, times the speed-up.
        load.spacing = min(load.spacing * _SPACING_GROWTH, max(load.gain, 1) / _SETTLED_COST)
        load.tokens_to_hold = hold_tokens * load.spacing * self._random.uniform(0.5, 1.5)

    def _compare(self, load: _Load, token_s: float, error_s: float) -> None:
        """Reports the gain since the last comparison. Without retrieval a token takes `token_s` ± `error_s`."""
        seconds = load.held_s + load.others.seconds
        seconds_alone = load.held_s + load.others.tokens * token_s
        prompts = self._prompt_steps
        self._prompt_steps = _PromptSteps()
        prompts_alone_s = prompts.seconds + (prompts.most_saved_s - prompts.most_lost_s) / 2
        doubt_s = (prompts.most_saved_s + prompts.most_lost_s) / 2
        error_s *= load.others.tokens
        self._report(Gain.of(seconds + prompts.seconds, seconds_alone + prompts_alone_s, error_s, doubt_s))
        load.gain += _GAIN_RATE * (seconds_alone / seconds - load.gain)
        load.others = _Tally()
        load.held_s = 0


@functools.cache
def _load_number(requests: int) -> int:
    return round(math.log(requests, _LOAD_RATIO))
