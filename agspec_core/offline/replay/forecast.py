"""Forecasts what retrieval, which is AgSpec's drafting from indexed text, would add to a model drafter.

The drafter is simulated. Retrieval, and the merge of its draft with the drafter's proposal, are the sidecar's code.

A real drafter is far better on text that is being copied than on new text, and one that was equally good everywhere
would flatter retrieval. So where retrieval's next token is right, the simulated drafter is right with a chance of
0.98, less 0.02 for each further depth. Elsewhere it has the chance that gives the user's tokens a step.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from agspec_core import _native
from agspec_core.offline.replay.lab import EVERYTHING, Lab
from agspec_core.offline.replay.player import RespellingBatch
from agspec_core.offline.replay.score import NO_DRAFT, Totals, Verification, verify
from agspec_core.policies import adaptive
from agspec_core.policies.cost import Cost

MAX_DEPTH = 32
DRAFTER_COST = 0.04
"""Each depth of the drafter costs this fraction of a step."""
_EASY_CHANCE = 0.98
_EASY_FADE = 0.02
_HARD_FADE = 0.85  # On text that is not copied, each further depth multiplies the drafter's chance by this factor.
SAME_MISTAKE = 0.4
"""A drafter that is wrong has retrieval's wrong token this often, which makes their agreement misleading.

SmolLM2-135M had that token at 76 of the 201 positions where both were wrong, in logs of SWE-agent."""
_EAGER = Cost(0.001, 64)  # A token costs 0.001 of a step and a draft may have 64, so retrieval drafts freely.


@dataclass(frozen=True)
class Forecast:
    depth: int
    alone: Totals
    merged: Totals
    retrieval_accepted: int
    """The drafter had not proposed this many of the tokens in `merged.accepted`."""

    def speedup(self, totals: Totals, cost: Cost) -> float:
        """Returns the speedup over plain decoding."""
        return totals.tokens / (totals.steps * (1 + DRAFTER_COST * self.depth) + cost.per_token * totals.drafted)

    def gain(self, cost: Cost) -> float:
        """Returns the speedup over the drafter alone."""
        return self.speedup(self.merged, cost) / self.speedup(self.alone, cost)


def parse_acceptance(text: str) -> tuple[float, ...]:
    """Returns vLLM's "Per-position acceptance rate": the fraction of drafts that are right up to each position."""
    try:
        rates = tuple(map(float, text.replace(",", " ").split()))
    except ValueError:
        rates = ()
    if not 0 < len(rates) <= MAX_DEPTH or not all(0 <= rate <= 1 for rate in rates):
        raise ValueError(f"give 1 to {MAX_DEPTH} acceptance rates from 0 to 1, such as 0.84,0.66,0.49, not {text!r}")
    if list(rates) != sorted(rates, reverse=True):
        raise ValueError(
            "each rate counts the drafts that are right up to its position, so none exceeds the one before"
        )
    return rates


@dataclass
class _Text:
    prompt: Sequence[int]
    output: list[int]


class _Call(_Text):
    """This class feeds one call's output to the native batch that drafts for the call."""

    def __init__(self, batch: _native.Batch, prompt: Sequence[int], output: list[int]) -> None:
        super().__init__(prompt, output)
        self._batch = batch
        self._sent = 0

    def ask(self, position: int, longest: int, proposal: Sequence[int] = (), verified: int = 0) -> list[int]:
        """Sends the output up to `position` and the last draft's length (`verified`), and returns the next draft."""
        drafts = self._batch.step(
            request_ids=[0],
            offsets=[self._sent],
            token_counts=[position - self._sent],
            verified_lens=[verified],
            max_draft_lens=[longest],
            finished=[int(position == len(self.output))],
            tokens=self.output[self._sent : position],
            proposal_lens=[len(proposal)],
            proposals=proposal,
        )
        self._sent = position
        return drafts.tokens


class Forecaster:
    """The constructor replays the episodes once, to learn what retrieval would draft at every position."""

    def __init__(self, lab: Lab, max_depth: int, same_mistake: float = SAME_MISTAKE) -> None:
        self._lab = lab
        self._same_mistake = same_mistake
        self._guesses: list[list[list[int]]] = []
        self._copied: list[NDArray[np.bool_]] = []
        for call in self._calls(self._lab.adaptive(_EAGER)):
            guesses = [[], *(call.ask(position, max_depth) for position in range(1, len(call.output)))]
            call.ask(len(call.output), 0)
            self._guesses.append(guesses)
            self._copied.append(np.array([guess[:1] == [truth] for guess, truth in zip(guesses, call.output)]))  # noqa: B905

    def forecast(self, acceptance: Sequence[float], cost: Cost) -> Forecast:
        depth = len(acceptance)
        rng = random.Random(1)
        runs = self._simulate(depth, 1 + sum(acceptance))
        # The drafter's work lengthens a step, so a drafted token costs a smaller fraction of the step.
        policy = self._lab.adaptive(replace(cost, per_token=cost.per_token / (1 + DRAFTER_COST * depth)))
        steps = []
        for call, run, guesses in zip(self._calls(policy), runs, self._guesses, strict=True):
            steps.append(NO_DRAFT)
            position = 1
            while position < len(call.output):
                proposal = self._proposal(call, position, run[position], depth, guesses, rng)
                draft = call.ask(position, max(cost.max_draft_len, depth), proposal, steps[-1].drafted) or proposal
                steps.append(verify(draft, call.output, position))
                position += steps[-1].accepted + 1
            call.ask(position, 0, verified=steps[-1].drafted)
        retrieval_accepted = policy.step_counts().accepted
        alone = Totals.of(step for run in runs for step in _alone(run, depth))
        return Forecast(depth, alone, Totals.of(steps), retrieval_accepted)

    def proposals(self, acceptance: Sequence[float]) -> Iterator[list[list[int]]]:
        """Yields, for each call, what the simulated drafter proposes after each token but the last."""
        depth = len(acceptance)
        rng = random.Random(1)
        calls = (call for episode in self._lab.episodes for call in episode.calls)
        for call, run, guesses in zip(calls, self._simulate(depth, 1 + sum(acceptance)), self._guesses, strict=True):
            text = _Text(call.prompt, call.output.tolist())
            yield [self._proposal(text, at, run[at], depth, guesses, rng) for at in range(1, len(text.output))]

    def _calls(self, policy: _native.Policy) -> Iterator[_Call]:
        player = replace(self._lab.player, index_kind=adaptive.INDEX)
        for episode in self._lab.episodes:
            batch = RespellingBatch(policy, player.tokenizer)
            for call, index in player.indexed_calls(episode, EVERYTHING):
                batch.start(0, index, call.call.role, call.prompt)
                yield _Call(batch, call.prompt, call.output.tolist())
                player.progress(len(call.output))

    def _simulate(self, depth: int, tokens_a_step: float) -> list[list[int]]:
        """Returns how many of the drafter's tokens are right, for each call and position.

        The drafter's chance on text that is not copied is found by bisection, so that it writes `tokens_a_step`.
        """
        rng = random.Random(0)
        # A position is equally hard at every depth.
        hardness = [np.array([rng.random() for _ in call]) for call in self._copied]
        # vLLM's rates are of steps with a draft, and the step that reads a call's prompt has none.
        tokens = sum(len(call) - 1 for call in hardness)
        low = 0.0
        high = 1.0
        for _ in range(7):
            middle = (low + high) / 2
            runs = [
                _right_runs(copied, hard, depth, middle) for copied, hard in zip(self._copied, hardness, strict=True)
            ]
            is_too_weak = tokens < tokens_a_step * sum(len(_alone(run, depth)) - 1 for run in runs)
            if is_too_weak:
                low = middle
            else:
                high = middle
        return runs

    def _proposal(
        self, call: _Text, position: int, right: int, depth: int, guesses: list[list[int]], rng: random.Random
    ) -> list[int]:
        """Returns `right` true tokens, then retrieval's wrong draft or some other stretch of the session."""
        wrong_at = position + right
        proposal = call.output[position:wrong_at]
        truth = call.output[wrong_at : wrong_at + 1]
        if right < depth and truth and guesses[wrong_at][:1] != truth and rng.random() < self._same_mistake:
            proposal += guesses[wrong_at]
        while len(proposal) < depth:
            text = call.prompt or call.output
            start = rng.randrange(len(text))
            proposal += text[start : start + depth]
        if right < depth and proposal[right : right + 1] == truth:
            proposal[right] ^= 1
        return proposal[:depth]


def _right_runs(copied: NDArray[np.bool_], hardness: NDArray[np.float64], depth: int, hard_chance: float) -> list[int]:
    """Returns how many tokens in a row the drafter gets right from each position."""
    runs = np.zeros(len(copied), dtype=int)
    alive = np.ones(len(copied), dtype=bool)
    for ahead in range(depth):
        is_right = hardness < np.where(copied, _EASY_CHANCE - _EASY_FADE * ahead, hard_chance * _HARD_FADE**ahead)
        alive &= np.concatenate([is_right, np.zeros(ahead, dtype=bool)])[ahead:]
        runs += alive
    return list(map(int, runs))


def _alone(run: Sequence[int], depth: int) -> list[Verification]:
    """Returns a call's steps with the drafter alone."""
    steps = [NO_DRAFT]
    position = 1
    while position < len(run):
        steps.append(Verification(depth, min(run[position], len(run) - position - 1), 0))
        position += steps[-1].accepted + 1
    return steps
