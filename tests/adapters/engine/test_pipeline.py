"""The fast mode's order of work, against a scripted sidecar on a real socket."""

import contextlib
import itertools
import logging
from types import SimpleNamespace

import pytest

from agspec_adapters.engine import governor as governor_module
from agspec_adapters.engine.governor import Governor, Plan
from agspec_adapters.engine.link import Link
from agspec_adapters.engine.pipeline import Pipeline
from agspec_adapters.failures import Failures
from agspec_proto.tags import Tags
from agspec_proto.v1.engine_pb2 import RegisterEngineRequest
from harness import eventually
from harness.sidecars import Scripted, Stubs


def counting(tokens, limit):
    return list(range(tokens[-1] + 1, tokens[-1] + 1 + limit))


class Engine:
    """Its requests count upwards. It notes each time that it is made to wait for the step it launched last."""

    def __init__(self, pipeline, sidecar, drafter):
        self.pipeline, self.sidecar, self.drafter = pipeline, sidecar, drafter
        self.last, self.waits, self.launches = {}, 0, 0

    def add(self, key, first, stop_tokens=(), max_len=10_000):
        self.last[key] = first
        self.pipeline.add(key, Tags(), [first], stop_tokens, max_len)
        link = self.pipeline.link
        if self.sidecar:
            eventually(lambda: link._requests[key].start.state.name == "DONE")

    def step(self, room=8, reshaped=None):
        if self.sidecar and self.sidecar.gate.is_set():
            eventually(lambda: self.pipeline.link.can_ask or self.pipeline.link.is_resting)  # A real step takes time.
        proposals = {key: self.drafter(last) for key, last in self.last.items() if self.drafter and self.launches}
        drafts = self.pipeline.drafts(dict.fromkeys(self.last, room), lambda: proposals)
        drafts = proposals if drafts is None else drafts
        if reshaped:
            self.pipeline.reshaped(reshaped)
        written, self.launches = {}, self.launches + 1
        for key, last in self.last.items():
            draft = drafts.get(key, [])
            accepted = next((at for at, token in enumerate(draft) if token != last + 1 + at), len(draft))
            written[key] = counting([last], accepted + 1)
            self.last[key] = written[key][-1]

        def output(number=self.launches):
            self.waits += number == self.launches
            return written.items()

        self.pipeline.launched(output, is_timed=True)
        return drafts

    def waits_in(self, steps):
        before = self.waits
        for _ in range(steps):
            self.step()
        return self.waits - before


@pytest.fixture
def start(folder):
    with contextlib.ExitStack() as stack:

        def engine(draft, timeout_s=10, drafter=None, **options):
            socket = Stubs(folder).engine_socket
            sidecar = draft and stack.enter_context(Scripted(draft).serving(socket))
            link = Link(
                socket, RegisterEngineRequest(), vocab_size=9999, timeout_s=timeout_s, failures=Failures(logging.root)
            )
            stack.callback(link.close)
            options.setdefault("governor", Governor(link.gains.append, is_on=False))  # These steps take no time.
            return Engine(Pipeline(link, has_drafter=bool(drafter), **options), sidecar, drafter)

        yield engine


def test_a_draft_follows_from_the_step_still_in_flight(start):
    engine = start(counting)
    engine.add("a", 10)
    assert [engine.step(3) for _ in range(4)] == [{}, {"a": [12, 13, 14]}, {"a": [16, 17, 18]}, {"a": [20, 21, 22]}]
    step = engine.sidecar.steps[-1]
    assert (step.verified_lens, step.timing.drafted_tokens, step.timing.micros > 0) == ([3], 3, True)


@pytest.fixture
def governor(monkeypatch):
    """Every step takes the same time."""
    monkeypatch.setattr(governor_module, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    return Governor(lambda gain: None)


@pytest.mark.parametrize("useless", [[], [1, 1]])
def test_it_stops_waiting_while_drafts_earn_nothing_and_notices_a_copy_in_a_long_pause(start, governor, useless):
    engine = start(lambda tokens, limit: useless, governor=governor)
    engine.add("a", 10)
    assert 192 < engine.waits_in(900) < 220
    asked = len(engine.sidecar.steps)
    assert engine.waits_in(80) == 0
    assert len(engine.sidecar.steps) - asked == 10
    engine.sidecar.draft = counting
    engine.waits_in(20)
    assert engine.waits_in(50) >= 30
    (seen,) = engine.sidecar.requests.values()
    assert seen == list(range(10, seen[-1] + 1))


def test_without_a_sidecar_it_never_waits(start):
    engine = start(None)
    engine.add("a", 10)
    assert engine.waits_in(10) == 0


def test_a_frozen_sidecar_costs_one_wait(start):
    engine = start(counting, timeout_s=0.5)
    engine.add("a", 10)
    engine.waits_in(3)
    engine.sidecar.gate.clear()
    assert engine.waits_in(30) == 1
    assert engine.pipeline.link.failures.counts == {"drafts came late": 1}


@pytest.mark.parametrize("end", [{"stop_tokens": {14}}, {"max_len": 5}])
def test_a_request_ends_where_its_reply_does(start, end):
    engine = start(counting)
    engine.add("a", 10, **end)
    engine.waits_in(4)
    assert list(engine.sidecar.requests.values()) == [[10, 11, 12, 13, 14]]
    assert engine.sidecar.steps[-1].finished == [1]


def test_a_reused_key_gets_nothing_of_the_request_before(start):
    engine = start(counting)
    engine.add("a", 10)
    engine.waits_in(2)
    engine.pipeline.remove(["a"])
    engine.add("a", 500)
    engine.waits_in(3)
    assert list(engine.sidecar.requests.values())[-1][:3] == [500, 501, 502]


def test_drafts_that_the_engine_cuts_or_pads_are_reported_as_they_ran(start):
    engine = start(lambda tokens, limit: counting(tokens, 6 if tokens[0] == 10 else 1))
    engine.add("a", 10)
    engine.add("b", 500)
    engine.waits_in(2)
    engine.step(reshaped={"a": [0] * 3, "b": [0] * 3})
    engine.step()
    step = engine.sidecar.steps[-1]
    assert (step.verified_lens, step.timing.drafted_tokens) == ([3, 1], 6)


def two_right(last):
    return [last + 1, last + 2, 1]


def test_proposals_go_out_and_the_drafters_share_is_reported(start):
    engine = start(counting, drafter=two_right)
    engine.add("a", 10)
    assert [engine.step(5) for _ in range(3)][1:] == [{"a": [12, 13, 14, 15, 16]}, {"a": [18, 19, 20, 21, 22]}]
    step = engine.sidecar.steps[-1]
    assert (step.proposal_lens, step.proposals, step.drafter_accepted_tokens) == ([3], [18, 19, 1], 2)


@pytest.mark.parametrize("draft", [None, lambda tokens, limit: [], lambda tokens, limit: [10_000]])
def test_with_no_usable_answer_the_proposal_goes_through(start, draft):
    engine = start(draft, drafter=two_right)
    engine.add("a", 10)
    assert [engine.step() for _ in range(3)][1:] == [{"a": [12, 13, 1]}, {"a": [15, 16, 1]}]


def test_a_sidecar_that_does_worse_than_the_drafter_is_soon_passed_over(start, governor):
    engine = start(lambda tokens, limit: [1] * limit, drafter=two_right, governor=governor)
    engine.add("a", 10)
    assert engine.waits_in(1000) <= 220
    assert engine.last["a"] >= 10 + 3 * 780
    assert sum(step.drafter_accepted_tokens for step in engine.sidecar.steps) > 60


def test_a_held_step_neither_waits_nor_asks_and_the_sidecar_catches_up(start):
    engine = start(counting)
    engine.add("a", 10)
    for _ in range(3):
        engine.step(3)
    asked, engine.pipeline.governor.plan = len(engine.sidecar.steps), lambda requests: Plan.REST
    assert (engine.waits_in(30), len(engine.sidecar.steps)) == (0, asked)
    del engine.pipeline.governor.plan
    last = engine.last["a"]
    assert engine.step(3) == {"a": [last + 1, last + 2, last + 3]}
