import contextlib
import logging
import socket
import threading

import pytest

from agspec_adapters.engine.connection import EngineRefusedError
from agspec_adapters.engine.governor import Governor
from agspec_adapters.engine.link import Link, Row, common_prefix
from agspec_adapters.engine.synchronous import Synchronous
from agspec_adapters.failures import Failures
from agspec_proto import lane
from agspec_proto.tags import Tags
from agspec_proto.v1.engine_pb2 import RegisterEngineRequest
from harness import SOURCE, eventually
from harness.sidecars import Scripted, Stubs, in_process

SECRET = "s" * 32
CYCLE = list(range(10, 20))


class Engine:
    """One request that writes CYCLE for ever, verified as a real engine would."""

    def __init__(self, folder, timeout_s=10, **registration):
        self.link = Link(
            Stubs(folder).engine_socket,
            RegisterEngineRequest(lane_version=lane.VERSION, **registration),
            vocab_size=100,
            timeout_s=timeout_s,
            failures=Failures(logging.getLogger("test")),
        )
        self.tokens = CYCLE * 5
        self.draft = []
        self.link.add("a", Tags(SECRET, "coder"), self.tokens)

    def expected(self, count):
        return [CYCLE[position % 10] for position in range(len(self.tokens), len(self.tokens) + count)]

    def step(self, timing=lane.NO_TIMING):
        accepted = len(self.draft) if self.draft == self.expected(len(self.draft)) else 0
        self.tokens += self.expected(accepted + 1)
        self.link.send([Row("a", len(self.draft), 4)], timing=timing)
        drafts = self.link.collect()
        self.draft = drafts.get("a", [])
        return self.draft

    def close(self):
        self.link.close()


@pytest.fixture
def start_engine(folder):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Engine(folder, **options)))


def scripted(folder, **options):
    return Scripted(lambda tokens, limit: [1, 2], **options).serving(Stubs(folder).engine_socket)


def test_drafts_arrive_and_verdicts_go_back(sidecar, start_engine):
    engine = start_engine()
    assert (draft := eventually(engine.step)) == engine.expected(len(draft))
    engine.step()
    (tally,) = (tally for tally in sidecar.status().tallies if tally.corpus)
    assert (tally.role, tally.steps, tally.drafted_tokens, tally.accepted_tokens) == ("coder", 1, *[len(draft)] * 2)
    assert not engine.link.failures.counts


def test_a_sidecar_of_another_release_is_refused_at_start_up(folder, start_engine):
    with scripted(folder, lane_version=0), pytest.raises(EngineRefusedError, match="different releases"):
        start_engine()


def test_each_comparison_is_reported_once(folder, start_engine):
    with scripted(folder) as sidecar:
        engine = start_engine()
        eventually(engine.step)
        engine.link.gains.extend([lane.Gain(5, 6, 1), lane.Gain(7, 9, 2)])
        for _ in range(3):
            engine.step()
        assert [step.gain.micros_alone for step in sidecar.steps[-3:]] == [6, 9, 0]


def test_a_request_that_ends_at_once_still_leaves_its_tokens(sidecar, start_engine, tokenizer):
    engine = start_engine()
    engine.tokens += tokenizer.encode("a final word")
    engine.link.end("a", 0)
    eventually(lambda: engine.link.send([]) or sidecar.status().tallies)
    eventually(lambda: sidecar.status().running_requests == 0)
    assert sidecar.draft(SECRET, "a final").text == " word"


def test_drafts_start_when_the_sidecar_does_and_come_back_after_a_restart(folder, start_engine):
    engine = start_engine()
    for _ in range(2):
        assert engine.step() == []
        with in_process(folder):
            assert (draft := eventually(engine.step)) == engine.expected(len(draft))
        assert [engine.step() for _ in range(5)] == [[]] * 5
    assert "drafts came late" not in engine.link.failures.counts  # Nobody waits for a dead sidecar.


def test_a_wrong_tokenizer_is_refused_at_start_up(sidecar, start_engine):
    with pytest.raises(EngineRefusedError, match="another tokenizer"):
        start_engine(probe_text=SOURCE, probe_tokens=[1, 2, 3])


def test_a_prompt_that_cannot_be_sent_costs_only_its_own_drafts(sidecar, start_engine):
    engine = start_engine()
    engine.link.add("b", Tags("", ""), [-1])
    engine.link.add("c", Tags("", "\ud800"), [1])
    engine.link.add("d", Tags("", ""), [2**31])
    eventually(lambda: engine.link.failures.counts["prompt not sent"] == 3)
    assert engine.step()
    assert list(engine.link.failures.counts) == ["prompt not sent"]


def test_a_watched_draft_is_not_given_out_but_is_compared_with_what_was_written(folder, start_engine):
    with Scripted(lambda tokens, limit: [CYCLE[len(tokens) % 10], CYCLE[(len(tokens) + 1) % 10], 99]).serving(
        Stubs(folder).engine_socket
    ) as sidecar:
        engine = start_engine()
        eventually(engine.step)
        right_tokens = []
        for written in (1, 1, 5):
            engine.tokens += engine.expected(written)
            right_tokens.append(engine.link.watch([Row("a", 3, 4)], 0, lane.NO_TIMING))
            assert engine.link.collect() == {}
            eventually(lambda: engine.link.can_ask)
        assert right_tokens == [0, 1, 2]
        assert [step.verified_lens for step in sidecar.steps[-3:]] == [[3], [0], [0]]


def test_every_accepted_token_is_counted_although_holds_interrupt_the_drafts(sidecar, start_engine):
    engine = start_engine()
    eventually(engine.step)
    turns, accepted, holds = Synchronous(engine.link, Governor(lambda gain: None)), 0, 0
    before = sidecar.status().retrieval_accepted_tokens
    for _ in range(200):
        right = common_prefix(engine.draft, engine.expected(len(engine.draft)))
        engine.tokens += engine.expected(right + 1)
        accepted += right
        eventually(lambda: engine.link.can_ask)
        if turns.step_ended(1, right + 1, is_timed=True, running=1):
            turns.ask([Row("a", len(engine.draft), 4)], 0, 1, [len(engine.draft)], len(engine.tokens))
        else:
            holds += 1
        engine.draft = engine.link.collect().get("a", [])
    assert holds and accepted
    eventually(lambda: sidecar.status().retrieval_accepted_tokens - before == accepted)


def outside_vocabulary(response):
    response.tokens[1] = 100


def too_long(response):
    response.draft_lens[0] = 5
    response.tokens[:] = [1] * 5


@pytest.mark.parametrize(
    "spoil",
    [
        outside_vocabulary,
        too_long,
        lambda response: response.tokens.pop(),
        lambda response: response.draft_lens.append(0),
        lambda response: response.ClearField("step"),
    ],
)
def test_a_lying_sidecar_gives_no_drafts_until_it_stops(folder, start_engine, spoil):
    with scripted(folder, spoil=spoil) as sidecar:
        engine = start_engine()
        drafts = []
        eventually(lambda: drafts.extend(engine.step()) or len(sidecar.steps) >= 3)
        assert drafts == []
        assert engine.link.failures.counts
        sidecar.spoil = None
        assert eventually(engine.step) == [1, 2]


def test_a_frozen_sidecar_costs_one_time_out_and_loses_no_tokens(folder, start_engine):
    with scripted(folder) as sidecar:
        engine = start_engine(timeout_s=0.5)
        eventually(engine.step)
        sidecar.gate.clear()
        assert [engine.step() for _ in range(50)] == [[]] * 50
        assert engine.link.failures.counts == {"drafts came late": 1}
        sidecar.gate.set()
        eventually(engine.step)
        assert list(sidecar.requests.values()) == [engine.tokens]
        assert sidecar.steps[-1].verified_lens == [0]  # The late draft is censored, not rejected.


def test_the_end_of_the_last_request_arrives_even_while_the_link_rests(sidecar, start_engine):
    engine = start_engine()
    eventually(engine.step)
    engine.link._rest_steps = 100
    engine.link.end("a", 0)
    engine.link.send([])
    eventually(lambda: sidecar.status().running_requests == 0)


def test_an_always_slow_sidecar_is_asked_less_and_less(folder, start_engine):
    with scripted(folder) as sidecar:
        engine = start_engine(timeout_s=0.05)
        eventually(engine.step)
        engine.link.failures.counts.clear()  # A busy machine may have made a step late already.
        permits = threading.Semaphore(0)
        sidecar.spoil = lambda response: permits.acquire(timeout=10)
        for _ in range(100):
            late = engine.link.failures.counts["drafts came late"]
            engine.step()
            if engine.link.failures.counts["drafts came late"] > late:
                permits.release()
                eventually(lambda: engine.link._receive(0))
        assert 5 <= engine.link.failures.counts["drafts came late"] <= 7


def test_a_lost_request_starts_again_with_its_output_as_prompt(folder, start_engine):
    with scripted(folder) as sidecar:
        engine = start_engine()
        eventually(engine.step)
        sidecar.spoil = lambda response: response.lost_request_ids.append(sidecar.starts[0].request_id)
        eventually(lambda: engine.step() and len(sidecar.starts) == 2)
        assert sidecar.requests[sidecar.starts[1].request_id] == engine.tokens
        assert (sidecar.starts[1].secret, sidecar.starts[1].role) == (SECRET, "coder")


@pytest.mark.parametrize("reply", [None, b"", b"\xff" * 64], ids=["absent", "closes", "garbage"])
def test_a_bad_fast_lane_falls_back_to_the_stream(folder, start_engine, reply):
    path = str(folder / "lane")
    with socket.socket(socket.AF_UNIX) as listener, scripted(folder, lane_path=path):
        if reply is not None:
            listener.bind(path)
            listener.listen()
        engine = start_engine()
        if reply is not None:
            with listener.accept()[0] as connection:
                connection.sendall(reply)
        assert eventually(engine.step) == [1, 2]
        assert len(engine.link.failures.counts) == 1


def test_a_slow_prompt_holds_up_only_its_own_session(folder):
    sidecar, release = Scripted(lambda tokens, limit: []), threading.Event()
    start = sidecar.StartRequest
    sidecar.StartRequest = lambda request, context: (
        (request.secret != SECRET or release.wait(30)) and start(request, context)
    )
    with sidecar.serving(Stubs(folder).engine_socket), contextlib.closing(Engine(folder)) as engine:
        engine.link.add("second", Tags(SECRET, "second"), [1])
        engine.link.add("other", Tags("o" * 32, "other"), [1])
        eventually(lambda: sidecar.starts)
        release.set()
        eventually(lambda: len(sidecar.starts) == 3)
        assert [each.role for each in sidecar.starts] == ["other", "coder", "second"]
