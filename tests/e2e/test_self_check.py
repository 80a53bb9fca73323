"""The check at start-up: what it leaves, what it measures, and what becomes of faults that are planted for it."""

import json
import subprocess
import tempfile
from pathlib import Path

import pytest

from agspec_adapters import Session
from agspec_adapters.vllm import versions
from agspec_adapters.vllm.setup import vllm_names
from harness import BIN, drafts, engines, servers, tiny_models
from harness.drafts import ragged_and_partly_wrong, right
from harness.sidecars import Stubs

pytestmark = [pytest.mark.vllm, pytest.mark.v2]

PROMPTS = [[3, 4, 5, 6, 7], [9, 8, 7, 50, 60, 70, 80]]
FREE = {"max_tokens": 40, "ignore_eos": True}


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setenv("AGSPEC_CAP", "15")


@pytest.fixture(scope="module")
def model():
    """Its engine arguments, and what a plain engine writes."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = tiny_models.arguments(Path(folder))
        with engines.running(arguments) as engine:
            expected = engine.generate(PROMPTS, **FREE)
        yield arguments, expected


def twelve(truth, chance):
    return truth[:12]


def traces(llm):
    runner = engines.core_of(llm).model_executor.driver_worker.model_runner
    counted = {
        metric.name: getattr(metric, "value", None) or getattr(metric, "count", 0) for metric in llm.get_metrics()
    }
    return {
        "requests": list(runner.req_states.req_id_to_index),
        "cached numbers": sum(int(cache[1:8].count_nonzero()) for cache in runner.kv_caches),
        "cached blocks": len(engines.core_of(llm).scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block),
        "metrics": [name for name, value in counted.items() if value and ("token" in name or "request" in name)],
    }


def long_starts(llm):
    """By the cache's block sizes, for a model with a very long context."""
    from agspec_adapters.vllm.worker.self_check.dummy_requests import _long_starts

    return [_long_starts(sizes, 2000, 262_000)[0] for sizes in ([16], [16, 528], [4224], [528, 262_144])]


def test_it_leaves_nothing_behind_and_its_timings_set_the_first_price(folder, model):
    with drafts.real_sidecar(folder, cost=None) as sidecar, engines.running(model[0], sidecar.socket) as engine:
        setup, status = engine.call(engines.setup_of), sidecar.status()
        assert not any(engine.call(traces).values()), engine.call(traces)
        assert engine.call(long_starts) == [1996, 1580, 4220, 1580]
    assert setup.self_check.startswith("passed (")
    assert 100 < int(setup.self_check.split("(")[1].split()[0]) < 500
    assert (status.requests, status.indexed_tokens, list(status.tallies), status.decode_seconds) == (0, 0, [], 0)
    assert len({each.drafted_tokens for each in setup.timings}) > 8
    assert all(each.micros > 0 for each in setup.timings)
    assert status.token_price not in (0, pytest.approx(0.1))  # The guess of a sidecar that has no timings.


@pytest.mark.parametrize(
    ("fault", "options", "graphs", "width", "said"),
    [
        pytest.param("wrong_logits_at_one_length", {}, "piecewise", 4, "and width 4, because", marks=pytest.mark.short),
        ("wrong_logits_at_one_length", {"async_scheduling": False}, "piecewise", 4, "and width 4, because"),
        ("wrong_logits_at_one_length", {"tensor_parallel_size": 2}, "piecewise", 4, "and width 4, because"),
        ("wrong_graphs_for_drafts", {}, "piecewise", 15, "no full graphs for drafts, because of the self-check: with"),
        ("fresh_tensor", {}, "piecewise", 15, "no full graphs, because of the self-check: with no drafts"),
        ("exception_in_capture", {}, "piecewise", 15, "for drafts, because of capturing raised RuntimeError: oper"),
    ],
)
def test_after_a_fault_it_steps_down_and_answers_correctly(
    folder, monkeypatch, model, fault, options, graphs, width, said
):
    (arguments, expected), stubs = model, Stubs(folder)
    if "tensor_parallel_size" in options:
        engines.allow_two_ranks(monkeypatch)
        with engines.running(arguments | options) as engine:
            expected = engine.generate(PROMPTS, **FREE)
    monkeypatch.setenv("AGSPEC_TEST_FAULT", fault)
    with engines.running(arguments | options, stubs.socket) as engine:
        setup = engine.call(engines.setup_of)
        assert (setup.graphs, setup.width) == (graphs, width)
        assert said in setup.stepped_down
        for shape in (twelve, right, ragged_and_partly_wrong):
            counts, _ = drafts.check(engine, stubs, PROMPTS, expected, shape, **FREE)
            assert counts["accepted"] > 20


@pytest.mark.parametrize("fault", ["fresh_tensor", "wrong_logits_at_one_length"])
def test_without_it_such_a_fault_turns_the_equality_tests_red(folder, monkeypatch, model, fault):
    (arguments, expected), stubs = model, Stubs(folder)
    monkeypatch.setenv("AGSPEC_TEST_FAULT", fault)
    monkeypatch.setenv("AGSPEC_SELF_CHECK", "0")
    texts = [prompt + output for prompt, output in zip(PROMPTS, expected, strict=True)]

    def draft(tokens, limit):
        return next((text[len(tokens) :][: min(limit, 12)] for text in texts if text[: len(tokens)] == tokens), [])

    with engines.running(arguments, stubs.socket) as engine:
        assert engine.call(engines.setup_of).self_check == "off"
        assert drafts.decode(engine, stubs, drafts.Scripted(draft), PROMPTS, **FREE)[0] != expected


@pytest.mark.skipif(engines.ON_GPU, reason="it needs the rig's stand-in for FlashMLA")
def test_it_sees_a_fault_that_needs_a_prompt_beside_a_decoding_request(folder, monkeypatch):
    monkeypatch.setenv("AGSPEC_TEST_FAULT", "prompt_sorted_before_decodes")
    monkeypatch.setenv("AGSPEC_TEST_MLA", "UNIFORM")
    with engines.running(tiny_models.arguments(folder, "mla"), Stubs(folder).socket) as engine:
        assert "a decoding request would run as a prompt" in engine.call(engines.setup_of).stepped_down


@pytest.mark.parametrize(
    ("fault", "said", "width"),
    [("coarse_rounding", "inconclusive", 15), ("rounding_as_large_as_a_fault", "could not", 0)],
)
def test_coarse_rounding_never_stops_the_engine(folder, monkeypatch, model, fault, said, width):
    monkeypatch.setenv("AGSPEC_TEST_FAULT", fault)
    with engines.running(model[0], Stubs(folder).socket) as engine:
        setup = engine.call(engines.setup_of)
    assert setup.self_check.startswith(said)
    assert setup.width == width


def test_a_hybrid_with_more_slots_than_blocks_gets_vllms_advice_and_no_restart(folder):
    flags = "--max-num-seqs", "256", "--num-gpu-blocks-override", "100", "--max-model-len", "64"
    with servers.serving_tiny(folder, tiny_models.arguments(folder, "conv"), *flags, wait=False) as server:
        assert server.process.wait(300) != 0
    assert "Please lower max_num_seqs to at most 100" in server.log.read_text()
    assert "starting it with" not in server.log.read_text()


def test_a_drafter_whose_graphs_are_broken_runs_without_them(folder, monkeypatch):
    monkeypatch.setenv("AGSPEC_TEST_FAULT", "drafters_graphs_do_nothing")
    arguments, speculation = tiny_models.with_drafter(folder, "mtp")
    with engines.running(arguments | {"speculative_config": speculation}, Stubs(folder).socket) as engine:
        setup = engine.call(engines.setup_of)
    assert (setup.graphs, setup.width) == ("ragged", 15)
    assert setup.stepped_down.startswith("no graphs for the model drafter, because of the self-check: only")


@pytest.mark.parametrize(
    ("fault", "restarts", "said"),
    [
        ("crash_in_graphs_for_drafts", 1, "no full graphs for drafts, because of a crash while checking drafts"),
        ("crash_at_any_draft", 3, "no retrieval, because of a crash while warming up and capturing graphs"),
    ],
)
def test_after_a_crash_serve_starts_it_again_one_step_down(folder, model, fault, restarts, said):
    arguments, expected = model
    with (
        servers.serving_tiny(folder, arguments, AGSPEC_TEST_FAULT=fault) as server,
        Session(server.sidecar.socket) as session,
    ):
        for prompt, output in [*zip(PROMPTS, expected, strict=True)] * 2:
            body = {"prompt": prompt, "return_token_ids": True} | FREE | session.tag()["extra_body"]
            assert json.loads(server.post("/v1/completions", body))["choices"][0]["token_ids"] == output
        assert (server.sidecar.accepted() > 20) == (restarts == 1)
        for command in (["agspec-sidecar", "status"], ["agspec", "doctor", "--url", server.url]):
            command = [BIN / command[0], *command[1:], "--socket", server.sidecar.socket]
            assert said in " ".join(subprocess.run(command, capture_output=True, text=True).stdout.split())
    assert server.log.read_text().count("starting it with --agspec-step-down") == restarts


def test_a_failure_that_is_not_ours_is_not_tried_again(folder, model):
    with servers.serving_tiny(folder, model[0], "--kv-cache-memory-bytes", "1024", wait=False) as server:
        assert server.process.wait(300) != 0
    assert "KV cache" in server.log.read_text()
    assert "starting it with" not in server.log.read_text()


def take_this_release_for_a_new_one():
    this = versions._release(versions.installed_version())
    versions._TESTED = tuple(each for each in versions._TESTED if each < this)


def change_it_too():
    take_this_release_for_a_new_one()
    assert not vllm_names.changes.__wrapped__()
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    del CudaGraphManager._init_candidates
    RejectionSampler._verify = lambda self, logits, batch: None


def test_a_newer_release_is_checked_and_served_with_a_warning(folder, model, capfd):
    (arguments, expected), stubs = model, Stubs(folder)
    with engines.running(arguments, stubs.socket, before=take_this_release_for_a_new_one) as engine:
        assert engine.call(engines.setup_of).self_check.startswith("passed")
        drafts.check(engine, stubs, PROMPTS, expected, right, **FREE)
    assert "is newer than any that AgSpec was tested with" in "".join(capfd.readouterr())


@pytest.mark.short
def test_a_newer_release_that_has_changed_a_hook_is_refused_with_its_name(folder):
    changed = r"CudaGraphManager has no _init_candidates.*RejectionSampler._verify takes \(logits, batch\), not"
    arguments = tiny_models.arguments(folder)
    with (
        pytest.raises(ValueError, match=changed),
        engines.running(arguments, Stubs(folder).socket, before=change_it_too),
    ):
        pass
