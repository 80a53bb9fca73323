"""The fast mode, on a tiny model."""

import json
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from agspec_adapters import Session
from harness import BIN, drafts, engines, eventually, tiny_models
from harness.drafts import ragged_and_partly_wrong, right
from harness.sidecars import Scripted, Stubs

pytestmark = [pytest.mark.vllm, pytest.mark.v2, pytest.mark.short]

LIMITS = {"max_num_batched_tokens": 96, "block_size": 32, "num_gpu_blocks_override": 11}
TEXT = [(7 * n * n + n) % 251 for n in range(300)]
FREE = {"max_tokens": 24, "ignore_eos": True}
SCHEMA = {"enum": ["a dark red apple", "a light blue plum"]}
CASES = {
    "batch": ([TEXT[start : start + 5 + start] for start in range(4)], FREE),
    "preempted": ([TEXT[start : start + 60] for start in (0, 10, 20, 30)], FREE | {"max_tokens": 48}),
    "schema": ([TEXT[:9], TEXT[9:14]], {"max_tokens": 30, "schema": SCHEMA}),
    "long": ([TEXT[5:12]], FREE | {"max_tokens": 80}),
}


@pytest.fixture(scope="module")
def stubs():
    with tempfile.TemporaryDirectory(prefix="agspec-") as folder:
        yield Stubs(Path(folder))


@pytest.fixture(scope="module")
def arguments(stubs):
    return tiny_models.arguments(stubs.socket.parent) | LIMITS


@pytest.fixture(scope="module")
def plain(arguments):
    with engines.running(arguments) as engine:
        return {name: engine.generate(prompts, **params) for name, (prompts, params) in CASES.items()}


@pytest.fixture(scope="module")
def engine(plain, arguments, stubs):
    with engines.running(arguments, stubs.socket) as running:
        yield running


@pytest.fixture
def decode(engine, plain, stubs):
    return lambda name, shape: drafts.check(engine, stubs, CASES[name][0], plain[name], shape, **CASES[name][1])


@pytest.fixture
def real_sidecar(engine, stubs):
    eventually(lambda: not engine.call(engines.is_connected))
    with drafts.real_sidecar(stubs.socket.parent, "--cap", "3") as sidecar:  # Short drafts make a request last.
        eventually(lambda: engine.call(engines.is_connected))
        yield sidecar.process


def test_it_is_the_default_and_status_and_doctor_say_why(engine, stubs, real_sidecar):
    assert engine.call(engines.is_fast)

    def shown(*command):
        command = [BIN / command[0], *command[1:], "--socket", stubs.socket]
        return " ".join(subprocess.run(command, capture_output=True, text=True).stdout.split())

    (setup,) = json.loads(shown("agspec-sidecar", "status", "--json"))["engine_setups"]
    assert (setup["mode"], setup["width"], setup["graphs"]) == ("fast", 64, "ragged")
    for text in shown("agspec-sidecar", "status", "--verbose"), shown("agspec", "doctor"):
        assert "mode fast (vLLM schedules asynchronously), width 64 (the default)" in text
        assert "self-check passed" in text


def test_a_request_with_a_grammar_gets_little_room_as_each_position_costs_a_mask(decode):
    counts, sidecar = decode("schema", right)
    assert counts["accepted"] > 10
    assert max(room for step in sidecar.steps for room in step.max_draft_lens) == 15


def test_preemption_starts_no_request_again(decode):
    counts, sidecar = decode("preempted", ragged_and_partly_wrong)
    assert counts["preemptions"] > 0
    assert counts["accepted"] > 50
    assert len(sidecar.starts) == 4


def test_the_longest_draft_is_accepted_whole(decode):
    counts, sidecar = decode("long", right)
    assert counts["accepted"] == counts["drafted"]
    assert max(length for step in sidecar.steps for length in step.verified_lens) == 64


def test_empty_room_is_not_counted_as_drafted(decode):
    counts, sidecar = decode("long", lambda truth, chance: [])
    assert sidecar.steps[0].max_draft_lens == [64]
    assert counts["drafted"] == 0


def test_what_follows_a_stop_token_is_not_indexed(engine, plain, stubs):
    (prompt,), (output,) = CASES["long"][0], plain["long"]
    end = next(at for at in range(10, 80) if output[at] not in output[:at])
    sidecar = drafts.knowing([prompt + output], right)
    outputs, _ = drafts.decode(engine, stubs, sidecar, [prompt], max_tokens=80, stop_token_ids=[output[end]])
    assert outputs == [output[: end + 1]]
    assert list(sidecar.requests.values()) == [prompt + output[: end + 1]]


def test_a_request_that_is_switched_off_never_reaches_the_sidecar(engine, plain, stubs):
    sidecar, (prompts, params) = Scripted(lambda tokens, limit: [5]), CASES["batch"]
    outputs, counts = drafts.decode(engine, stubs, sidecar, prompts, **params, extra_args={"agspec_off": 1})
    assert (outputs, sidecar.starts, counts["drafted"]) == (plain["batch"], [], 0)


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_frozen_or_killed_sidecar_costs_at_most_one_time_out(engine, plain, stubs, real_sidecar, fault):
    prompts, params = CASES["long"]
    with Session(stubs.socket) as session:
        params = params | {"extra_args": session.tag()["extra_body"]["vllm_xargs"]}
        assert engine.generate(prompts, **params) == plain["long"]
        accepted, late = stubs.accepted(), engine.counts().get("drafts came late", 0)
        engine.call(engines.begin, prompts[0], params)
        while stubs.accepted() < accepted + 10:
            engine.call(engines.step)
        real_sidecar.send_signal(fault)
        assert engine.call(engines.finish) == plain["long"][0]
        real_sidecar.send_signal(signal.SIGCONT)
    assert engine.counts().get("drafts came late", 0) - late == (fault == signal.SIGSTOP)
