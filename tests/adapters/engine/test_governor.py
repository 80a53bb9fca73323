"""The governor and the sidecar's sums, on a made-up clock."""

import random
import time

import pytest

from agspec_adapters.engine.governor import Governor, Plan
from agspec_core import _native
from agspec_core.policies import adaptive
from agspec_sidecar.observability.speedups import Speedups

STEP_S = 0.01
COLUMNS = "request_ids", "offsets", "token_counts", "verified_lens", "max_draft_lens", "finished"


class Engine:
    """`drafted(chance, position, requests)` gives a step's tokens for each request, and its time in plain steps."""

    def __init__(self, monkeypatch, drafted, alone=lambda chance, position: 1, seed=0, noise=0.1, **options):
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        self.now = self.alone_s = self.position = self.held = self.watched_at = self.watched_tokens = 0
        self.drafted, self.alone, self.noise, self.chance = drafted, alone, noise, random.Random(seed)
        policy = adaptive.policy(None)
        batch, self.speedups = _native.Batch(policy), Speedups(policy, lambda: self.now)
        row = {name: [0] for name in COLUMNS}
        self.governor = Governor(lambda gain: batch.step(**row, tokens=[], gain=gain), **options)

    def run(self, tokens, requests=lambda chance: 1, is_timed=True):
        """Returns the true speed-up meanwhile."""
        began, end, alone_s = self.now, self.position + tokens, 0
        while self.position < end:
            count, own = requests(self.chance), self.alone(self.chance, self.position)
            plan, step_s = self.governor.plan(count), STEP_S * (1 + count / 20)
            is_held = plan is not Plan.DRAFT
            if plan is Plan.WATCH:
                self.governor.watched(count, min(self.watched_tokens, self.position - self.watched_at))
                self.watched_at = self.position
                self.watched_tokens = self.drafted(random.Random(self.position), self.position, count)[0] - 1
            written, cost = (own, 1) if is_held else self.drafted(self.chance, self.position, count)
            written = max(written, own)
            self.now += step_s * cost * self.chance.gauss(1, self.noise)
            self.governor.step_ended(count, count * written, written / own, is_held=is_held, is_timed=is_timed)
            self.speedups.note()
            alone_s += sum(step_s / self.alone(self.chance, self.position + each) for each in range(written))
            self.position, self.held = self.position + written, self.held + is_held
        self.alone_s += alone_s
        return alone_s / (self.now - began)


def agent(chance, position, requests):
    """Prose, in which drafts lose a little, and then a copy."""
    return (1, 1.03) if position % 500 < 150 else (chance.choice([1, 2, 5, 16]), 1.2)


def losing(loss):
    return lambda chance, position, requests: (1 + (chance.random() < 0.2), 1.2 * loss)


def test_once_settled_the_holds_cost_under_a_hundredth_of_the_gain(monkeypatch):
    ungoverned = Engine(monkeypatch, agent, is_on=False, noise=0).run(200_000)
    engine = Engine(monkeypatch, agent, noise=0)
    engine.run(10_000)
    assert 0.99 < (engine.run(200_000) - 1) / (ungoverned - 1) < 1.005


@pytest.mark.parametrize("loss", [1.02, 1.05, 1.3, 4])
def test_a_loss_is_stopped_and_shown_and_a_later_gain_is_found(monkeypatch, loss):
    engine = Engine(monkeypatch, losing(loss), noise=0.02)
    speed = engine.run(40_000)
    assert speed > 0.99
    assert engine.speedups.overall().ratio == pytest.approx(speed, abs=0.01)
    engine.drafted = agent
    engine.run(200)
    assert engine.run(5000) > 1.9


@pytest.mark.parametrize("prose", [lambda *_: (1, 1.02), losing(1.1)], ids=["no gain", "a loss"])
def test_a_copy_after_long_thinking_is_drafted(monkeypatch, prose):
    engine = Engine(monkeypatch, prose, noise=0.02)
    for _ in range(3):
        engine.drafted = prose
        assert engine.run(3000) > 0.98
        engine.drafted = lambda *_: (20, 2)
        assert engine.run(800) > 6


def test_each_load_is_judged_by_itself(monkeypatch):
    def drafted(chance, position, requests):
        return (3, 1.1) if requests < 10 else (1, 1.2)

    engine = Engine(monkeypatch, drafted, noise=0.02)
    speeds = [[engine.run(3000, lambda chance, n=n: n) for n in (2, 40)] for _ in range(4)]
    assert speeds[-1][0] > 2.6
    assert speeds[-1][1] > 0.99


@pytest.mark.parametrize("has_drafter", [False, True])
def test_the_interval_holds_the_truth_on_a_noisy_machine_with_a_changing_load(monkeypatch, has_drafter):
    def alone(chance, position):
        """A model drafter is better at a copy than at prose."""
        return (2 if position % 500 < 150 else 4) if has_drafter else 1

    hits, errors = 0, []
    for seed in range(20):
        engine = Engine(monkeypatch, agent, alone, seed, has_drafter=has_drafter)
        for requests in (1, 8) * 3:
            engine.run(6000, lambda chance, n=requests: n)
        truth = engine.alone_s / engine.now
        found = engine.speedups.overall()
        hits += found.low < truth < found.high
        errors.append(found.ratio / truth - 1)
    assert hits >= 17
    assert abs(sum(errors) / len(errors)) < (0.05 if has_drafter else 0.02)


def test_it_is_not_known_at_first_and_the_last_minutes_stand_apart(monkeypatch):
    engine = Engine(monkeypatch, agent)
    engine.run(60)
    assert engine.speedups.overall().ratio == 0
    engine.run(60_000)
    engine.drafted = lambda *_: (1, 1)
    engine.run(40_000)
    assert engine.speedups.recent().ratio == pytest.approx(1, abs=0.05)
    assert engine.speedups.overall().ratio > 1.3


def test_a_hold_that_cannot_be_timed_does_not_last(monkeypatch):
    engine = Engine(monkeypatch, agent)
    while not engine.held:
        engine.run(1)
    engine.run(5000, is_timed=False)
    assert engine.held <= 9


def test_a_pause_goes_on_beside_prompts_and_ends_there_too(monkeypatch):
    engine = Engine(monkeypatch, losing(1.3), noise=0.02)
    speeds = [engine.run(steps, is_timed=steps == 10) for _ in range(500) for steps in (10, 30)]
    assert sum(speeds[-400:]) / 400 > 0.98
    engine.drafted, held = agent, engine.held
    engine.run(5000, is_timed=False)
    assert engine.held - held <= 1024 + 8


def test_a_stall_is_neither_a_loss_nor_a_pause(monkeypatch):
    engine = Engine(monkeypatch, agent, noise=0)
    engine.run(5200)
    for _ in range(20):
        engine.now += 60
        engine.run(317)
    assert 2 < engine.speedups.overall().ratio < 2.4
