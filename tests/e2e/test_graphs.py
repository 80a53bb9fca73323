"""Drafts through vLLM's own memory profiling, warm-up, capture and dispatch, with each kind of graph."""

import itertools
import random
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from harness import drafts, engines, steps, tiny_models
from harness.drafts import ragged_and_partly_wrong, right
from harness.engines import with_graphs
from harness.forced import FORCING, gap, own_choices
from harness.sidecars import Stubs

pytestmark = [pytest.mark.vllm, pytest.mark.v2]

PROMPTS = [[3, 4, 5, 6, 7], [9, 8, 7, 50, 60, 70, 80], list(range(100, 140))]
FREE = {"max_tokens": 48, "ignore_eos": True}
KINDS = ("ragged", "uniform", "piecewise")
DRAFTERS = ("mtp", "eagle3", "dflash", "draft_model")
on_the_rig = pytest.mark.skipif(engines.ON_GPU, reason="it needs the rig's stand-ins for attention back ends")


@pytest.fixture(scope="module")
def models():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def once():
    """Keeps what a reference engine gave, for the module's other tests."""
    kept = {}
    return lambda key, run: kept[key] if key in kept else kept.setdefault(key, run())


@pytest.fixture
def log(folder, monkeypatch):
    monkeypatch.setenv("AGSPEC_CAP", "15")  # It has every kind of step, and the rig starts in half the time.
    return steps.Log(folder, monkeypatch)


def plain_outputs(arguments):
    with engines.running(arguments) as engine:
        return engine.generate(PROMPTS, **FREE)


def sometimes_none(truth, chance):
    return ragged_and_partly_wrong(truth, chance) if chance.random() < 0.6 else []


def check_replays(found, kind):
    share = steps.replayed_fraction(found.model, "PIECEWISE" if kind == "piecewise" else "FULL")
    print(f"{share:.0%} of {sum(step.decodes for step in found.model)} decode steps replayed a {kind} graph")
    assert share >= 0.95


def proposals_by_text(found):
    return {tuple(each.text): each.tokens for each in found.proposal if min(each.tokens) >= 0}


@on_the_rig
@pytest.mark.parametrize(
    ("method", "kind", "ranks"),
    [
        *itertools.product(DRAFTERS, KINDS, [1]),
        ("mtp", "ragged", 2),
    ],
)
def test_a_drafter_proposes_what_it_does_alone_without_graphs(
    folder, monkeypatch, models, once, log, method, kind, ranks
):
    (arguments, speculation), stubs = tiny_models.with_drafter(models / method, method), Stubs(folder)
    arguments |= {"speculative_config": speculation, "tensor_parallel_size": ranks}
    if ranks > 1:
        engines.allow_two_ranks(monkeypatch)
    expected, alone = once((method, ranks), lambda: (plain_outputs(arguments), proposals_by_text(log.take())))
    with engines.running(arguments | with_graphs(kind, monkeypatch), stubs.socket) as engine:
        assert engine.call(engines.setup_of).graphs == kind
        log.take()
        counts, _ = drafts.check(engine, stubs, PROMPTS, expected, sometimes_none, **FREE)
        assert counts["accepted"] > 20
        assert engine.generate(PROMPTS[:1], **FREE) == expected[:1]
    found = log.take()
    check_replays(found, kind)
    if kind != "piecewise":
        assert steps.replayed_fraction(found.drafter, "FULL") >= 0.95
    proposed = proposals_by_text(found)
    shared = sorted(proposed.keys() & alone.keys())
    assert len(shared) > 60
    assert [proposed[text] for text in shared] == [alone[text] for text in shared]


def rows_outside_dflashs_graph(llm):
    drafter = engines.core_of(llm).model_executor.driver_worker.model_runner.speculator
    return max(0, 1 + 64 - drafter._num_graph_context_tokens(1))


def test_dflashs_graph_takes_in_a_whole_verified_draft(folder, models):
    arguments, speculation = tiny_models.with_drafter(models / "dflash", "dflash")
    arguments |= {"speculative_config": speculation, "max_num_seqs": 1, "dtype": "bfloat16"}
    with engines.running(arguments, Stubs(folder).socket) as engine:
        assert engine.call(rows_outside_dflashs_graph) == 0


@pytest.mark.parametrize(
    ("name", "head_size", "kind", "options"),
    [
        *(pytest.param("dense", size, "ragged", "", marks=pytest.mark.gpu) for size in (64, 128, 256)),
        pytest.param("dense", 128, "uniform", "mtp", marks=pytest.mark.gpu),
        pytest.param("gdn", 256, "ragged", "mtp prefix-caching", marks=pytest.mark.gpu),
        ("gdn", 64, "ragged", ""),
        ("gdn", 64, "uniform", "prefix-caching"),
        ("gdn", 64, "piecewise", "prefix-caching"),
    ],
)
def test_in_bfloat16_with_a_rejection_at_every_position(folder, monkeypatch, log, name, head_size, kind, options):
    """In bfloat16 near-ties flip. So both engines are forced along one text, and the tokens that they would choose
    are compared, and their logits. A hybrid's long prompt crosses into a new block of the cache as it decodes."""
    overrides = {"head_dim": head_size} | ({"hidden_size": 4 * head_size} if name == "dense" else {})
    (arguments, mtp), stubs = tiny_models.with_drafter(folder, "mtp", name, **overrides), Stubs(folder)
    arguments |= {"enable_prefix_caching": "prefix-caching" in options, "dtype": "bfloat16", "max_model_len": 1024}
    ours = {"worker_cls": f"{FORCING}.AgSpecWorker", "speculative_config": mtp if "mtp" in options else None}
    prompts, script = [PROMPTS[0], PROMPTS[2] * 8], random.Random(0).choices(range(256), k=150)
    with engines.running(arguments | {"worker_cls": f"{FORCING}.PlainWorker"}) as engine:
        expected = engine.call(own_choices, prompts, script)
        one_token_more = engine.call(own_choices, [[*prompts[0], 1]], script[:8])
    positions, rejected = itertools.count(), set()

    def wrong_at_each_position_in_turn(truth, chance):
        at = next(positions) % 19  # The last four: no wrong token, and then no draft, for both requests at once.
        rejected.add(at if len(truth) == 15 else None)
        return [token ^ (position == at) for position, token in enumerate(truth)] if at < 16 else []

    sidecar = drafts.knowing([prompt + script for prompt in prompts], wrong_at_each_position_in_turn)
    with (
        sidecar.serving(stubs.engine_socket),
        engines.running(arguments | ours | with_graphs(kind, monkeypatch), stubs.socket) as engine,
    ):
        log.take()
        drafted = engine.call(own_choices, prompts, script)
        assert engine.counts()["accepted"] > 200
    check_replays(log.take(), kind)

    assert rejected >= set(range(17))
    assert gap(drafted, expected) < 0.25 < gap(one_token_more[2:], expected[2:])  # Logits round to 1/32.
    assert sum(a[1] == b[1] for a, b in zip(drafted, expected, strict=True)) > 0.9 * len(expected)


@on_the_rig
def test_neither_warm_up_nor_drafts_go_beyond_the_largest_graph(folder, models, once, log):
    arguments, stubs = tiny_models.arguments(models), Stubs(folder)
    expected = once(("dense", 1), lambda: plain_outputs(arguments))
    sizes = {"max_prefill_cudagraph_capture_tokens": 24, "max_decode_cudagraph_capture_tokens": 24}
    with engines.running(arguments | {"compilation_config": sizes}, stubs.socket) as engine:
        assert max(each.rows for each in log.take().logits) == 24  # vLLM keeps the memory for those free.
        _, sidecar = drafts.check(engine, stubs, PROMPTS, expected, right, **FREE)
        assert engine.generate(PROMPTS, **FREE) == expected
    found = log.take()
    assert max(step.tokens for step in found.model if step.decodes) == 24
    assert steps.replayed_fraction(found.model, "FULL") == 1
    assert 21 in {step.draft_budget for step in sidecar.steps}


def beside_a_prompt(llm):
    """A request decodes while a second one's prompt is read."""
    from vllm import SamplingParams

    engines.begin(llm, PROMPTS[0], FREE)
    for _ in range(4):
        engines.step(llm)
    llm.llm_engine.add_request("late", {"prompt_token_ids": PROMPTS[1]}, SamplingParams(temperature=0, max_tokens=1))
    while llm.llm_engine.has_unfinished_requests():
        engines.step(llm)


def full_graphs(llm):
    graphs = engines.core_of(llm).model_executor.driver_worker.model_runner.cudagraph_manager.graphs
    return [(shape.uniform_token_count, shape.num_reqs) for shape in graphs]


@on_the_rig
def test_uniform_graphs_are_few_and_pad_little(folder, models, log):
    arguments, stubs = tiny_models.arguments(models, "mla") | {"max_num_seqs": 64}, Stubs(folder)
    sidecar = drafts.Scripted(lambda tokens, limit: [5] * min(limit, 2 if tokens[0] == 3 else 15))
    with sidecar.serving(stubs.engine_socket), engines.running(arguments, stubs.socket) as engine:
        setup, graphs = engine.call(engines.setup_of), engine.call(full_graphs)
        log.take()
        engine.generate([[10 + number] * 4 for number in range(9)], max_tokens=24, ignore_eos=True)
        assert {step.padded for step in log.take().model if step.tokens == 9 * 16} == {10 * 16}
        engine.call(beside_a_prompt)
    assert list(setup.uniform_lens) == [0, 1, 3, 7, 15]
    assert {length * requests for length, requests in graphs if length > 1} == set(setup.graph_sizes)
    assert sum(length > 1 for length, _ in graphs) <= 60
    # This back end takes ragged drafts outside its graphs, so a draft of 2 is padded to 3 only inside them.
    assert [each.drafts for each in log.take().logits if each.rows - each.drafts == 2] == [2]


@on_the_rig
def test_an_mla_back_end_that_decodes_one_token_at_a_time_gets_no_drafts(folder, monkeypatch, models):
    arguments, stubs = tiny_models.arguments(models, "mla") | {"enforce_eager": True}, Stubs(folder)
    monkeypatch.setenv("AGSPEC_TEST_MLA", "SINGLE_ONLY")
    with engines.running(arguments, stubs.socket) as engine:
        setup = engine.call(engines.setup_of)
        _, counts = drafts.decode(engine, stubs, drafts.Scripted(lambda tokens, limit: [5]), PROMPTS, **FREE)
    assert (setup.width, counts["drafted"]) == (0, 0)
    assert "as a prompt" in setup.width_reason


@on_the_rig
def test_warm_up_has_as_many_logits_as_a_model_drafter_gives_a_full_batch(folder, monkeypatch, models, log):
    monkeypatch.setenv("AGSPEC_SELF_CHECK", "0")
    arguments, speculation = tiny_models.with_drafter(models / "mtp", "mtp")
    sizes = {"max_prefill_cudagraph_capture_tokens": 16, "max_decode_cudagraph_capture_tokens": 16}
    arguments |= {"speculative_config": speculation, "compilation_config": sizes}
    with engines.running(arguments | {"max_num_seqs": 16, "max_num_batched_tokens": 80}, Stubs(folder).socket):
        assert max(each.rows for each in log.take().logits) == 16 * (1 + 3)


def plans_on_other_back_ends(llm):
    """The rig's back end takes the name of Triton's, and then the model takes Gemma 4's image tokens."""
    from agspec_adapters.vllm.setup import graph_plan

    runner = engines.core_of(llm).model_executor.driver_worker.model_runner
    with mock.patch.object(runner.attn_groups[0][0].backend, "get_name", lambda: "TRITON_ATTN"):
        on_triton = graph_plan.choose(runner, user_chose_ragged=False)
    with mock.patch.dict(vars(runner.model_config), is_mm_prefix_lm=True):
        return on_triton.kind, graph_plan.why_vllm_dropped_full_graphs(runner)


@on_the_rig
def test_graphs_for_drafts_end_at_2048_tokens_and_suit_the_back_end(folder, monkeypatch, models):
    monkeypatch.setenv("AGSPEC_SELF_CHECK", "0")
    sizes = {"cudagraph_mode": "FULL_DECODE_ONLY", "max_cudagraph_capture_size": 4096}
    limits = {"max_num_seqs": 40, "max_num_batched_tokens": 8192, "compilation_config": sizes, "spec_tokens": 64}
    with engines.running(tiny_models.arguments(models) | limits, Stubs(folder).socket) as engine:
        assert 2048 - 65 < max(engine.call(engines.setup_of).graph_sizes) <= 2048
        on_triton, with_images = engine.call(plans_on_other_back_ends)
    assert on_triton == "uniform"
    assert "--language-model-only" in with_images
