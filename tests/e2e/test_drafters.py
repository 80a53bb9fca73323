"""AgSpec beside a model drafter, with tiny random models and drafters. test_graphs.py has more set-ups."""

import math
import random
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from agspec_adapters import Session
from harness import drafts, engines, eventually, tiny_models
from harness.drafts import ragged_and_partly_wrong, right
from harness.sidecars import Scripted, Stubs

pytestmark = [pytest.mark.vllm, pytest.mark.v2]

METHODS = ["mtp", "eagle3", "dflash"]
short_with_mtp = pytest.mark.parametrize(
    "rig", [pytest.param(each, marks=[pytest.mark.short] * (each == "mtp")) for each in METHODS], indirect=True
)

PROMPTS = [[3, 4, 5, 6, 7], [9, 8, 7, 50, 60, 70, 80]]
FREE = {"max_tokens": 32, "ignore_eos": True}
GRAMMAR = {"max_tokens": 30, "schema": {"enum": ["a dark red apple", "a light blue plum"]}}
CHI_SQUARE_LIMIT = 13.8  # Two degrees of freedom, p = 0.001.


def count_steps(llm, prompt, params):
    """Returns a request's tokens, and in how many steps it got them."""
    engines.begin(llm, prompt, params)
    seen = []
    while llm.llm_engine.has_unfinished_requests():
        seen += [list(output.outputs[0].token_ids) for output in engines.step(llm)]
    return seen[-1], len(seen)


@pytest.fixture(scope="module", params=METHODS)
def rig(request):
    with tempfile.TemporaryDirectory(prefix="agspec-") as name:
        arguments, speculation = tiny_models.with_drafter(Path(name), request.param)
        arguments["max_num_seqs"] = 8
        with engines.running(arguments) as engine:
            expected, by_grammar = (engine.generate(PROMPTS, **params) for params in (FREE, GRAMMAR))
        with engines.running(arguments | {"speculative_config": speculation}) as engine:
            _, steps_alone = engine.call(count_steps, PROMPTS[0], FREE)
            drafted_alone = engine.counts()["drafted"]
        stubs = Stubs(Path(name))
        with engines.running(arguments | {"speculative_config": speculation}, stubs.socket) as engine:
            yield SimpleNamespace(**locals(), method=request.param)


@short_with_mtp
def test_without_a_sidecar_the_drafter_works_as_it_does_alone(rig):
    before = rig.engine.counts()["drafted"]
    assert rig.engine.call(count_steps, PROMPTS[0], FREE) == (rig.expected[0], rig.steps_alone)
    assert rig.engine.counts()["drafted"] - before == pytest.approx(rig.drafted_alone, abs=3)
    assert rig.engine.generate(PROMPTS, **GRAMMAR) == rig.by_grammar


@short_with_mtp
def test_right_drafts_go_beyond_the_drafters_depth(rig):
    counts, sidecar = drafts.check(rig.engine, rig.stubs, PROMPTS, rig.expected, right, **FREE)
    assert counts["accepted"] > 50
    assert {length for step in sidecar.steps for length in step.proposal_lens} - {0} == {3}


@pytest.mark.parametrize("case", ["free", "grammar"])
def test_ragged_and_partly_wrong_drafts(rig, case):
    expected, params = (rig.expected, FREE) if case == "free" else (rig.by_grammar, GRAMMAR)
    counts, _ = drafts.check(rig.engine, rig.stubs, PROMPTS, expected, ragged_and_partly_wrong, **params)
    assert 10 < counts["accepted"] < counts["drafted"]


@pytest.mark.parametrize("useless", [[], [tiny_models.VOCAB_SIZE]])
def test_missing_or_bad_drafts_leave_the_drafters(rig, useless):
    counts, _ = drafts.check(rig.engine, rig.stubs, PROMPTS[:1], rig.expected[:1], lambda *_: useless, **FREE)
    assert counts["drafted"] == pytest.approx(rig.drafted_alone, abs=3)


def test_the_drafter_sees_the_same_context_after_long_drafts_as_after_none(rig):
    """Its cache must follow drafts that are longer than its own."""

    def proposals_by_position(shape):
        _, sidecar = drafts.check(rig.engine, rig.stubs, PROMPTS[:1], rig.expected[:1], shape, **FREE)
        return {step.offsets[0] + step.token_counts[0]: step.proposals for step in sidecar.steps if step.proposals}

    short = proposals_by_position(lambda truth, chance: [*truth[:1], 0])
    long = proposals_by_position(lambda truth, chance: [*truth[:7], 0])
    shared = short.keys() & long.keys()
    assert len(shared) >= 3
    assert [short[at] for at in shared] == [long[at] for at in shared]


def test_a_repeated_call_takes_half_the_steps_and_outlives_the_sidecar(rig):
    eventually(lambda: not rig.engine.call(engines.is_connected))
    with drafts.real_sidecar(rig.stubs.socket.parent) as sidecar, Session(sidecar.socket) as session:
        eventually(lambda: rig.engine.call(engines.is_connected))
        params = FREE | {"extra_args": session.tag()["extra_body"]["vllm_xargs"]}
        before = rig.engine.counts()["accepted"]
        assert rig.engine.generate(PROMPTS[:1], **params) == rig.expected[:1]
        tokens, steps = rig.engine.call(count_steps, PROMPTS[0], params)
        assert tokens == rig.expected[0]
        assert steps <= rig.steps_alone / 2

        rig.engine.call(engines.drain)
        eventually(lambda: sidecar.status().running_requests == 0)
        status = sidecar.status()
        assert [(each.drafter, each.drafter_depth) for each in status.engine_setups] == [(rig.method, 3)]
        accepted = rig.engine.counts()["accepted"] - before
        assert status.drafter_accepted_tokens + status.retrieval_accepted_tokens == pytest.approx(accepted, abs=3)
        assert status.retrieval_accepted_tokens > 20

        rig.engine.call(engines.begin, PROMPTS[1], params)
        for _ in range(4):
            rig.engine.call(engines.step)
        sidecar.process.kill()
        assert rig.engine.call(engines.finish) == rig.expected[1]


def test_temperature_one_keeps_the_distribution(rig):
    """The logprobs give the chances with which each token should have been drawn. Three tokens are allowed."""
    chance = random.Random(0)  # Each model has its own favourite among them, so the drafts must have none.
    sidecar = Scripted(lambda tokens, limit: chance.choices([10, 11, 12], k=min(limit, len(tokens) % 6)))
    eventually(lambda: not rig.engine.call(engines.is_connected))
    with sidecar.serving(rig.stubs.engine_socket):
        eventually(lambda: rig.engine.call(engines.is_connected))
        before = Counter(rig.engine.counts())
        draws = rig.engine.call(sample_among_three)
        counts = Counter(rig.engine.counts()) - before
    assert counts["drafted"] > counts["accepted"] > 40
    seen, expected = Counter(token for token, _ in draws), sum((Counter(chances) for _, chances in draws), Counter())
    assert sum((seen[token] - count) ** 2 / count for token, count in expected.items()) < CHI_SQUARE_LIMIT


def sample_among_three(llm):
    from vllm import SamplingParams

    allowed = [10, 11, 12]
    params = SamplingParams(
        n=8, temperature=1, max_tokens=40, allowed_token_ids=allowed, logprobs=3, logprob_token_ids=allowed
    )
    (result,) = llm.generate({"prompt_token_ids": PROMPTS[0]}, params, use_tqdm=False)
    draws = []
    for output in result.outputs:
        for token, step in zip(output.token_ids, output.logprobs, strict=True):
            weights = {each: math.exp(step[each].logprob) for each in allowed}
            draws.append((token, {each: weight / sum(weights.values()) for each, weight in weights.items()}))
    return draws
