"""Greedy output with AgSpec equals that of a plain engine, on real vLLM with a real model."""

import contextlib
import tempfile
from pathlib import Path

import grpc
import pytest

from agspec_adapters import Session
from agspec_cli.processes import start_sidecar, stop
from agspec_core.text.tokenizer import load_tokenizer
from harness import SMOL, SOURCE, drafts, engines, eventually, tiny_models
from harness.drafts import right
from harness.engines import is_connected
from harness.sidecars import Scripted, Stubs

pytestmark = pytest.mark.vllm

MAX_MODEL_LEN = 256
TOKEN_BUDGET = 96
VOCAB_SIZE = 49152
ENGINE = {
    "model": SMOL,
    "max_model_len": MAX_MODEL_LEN,
    "max_num_batched_tokens": TOKEN_BUDGET,
    "max_num_seqs": 4,
    "block_size": 32,
    "num_gpu_blocks_override": 11,
    "kv_cache_memory_bytes": 1 << 28,
    "enable_prefix_caching": False,
}
OPENINGS = ["def fibonacci(n):", "The capital of France is", "import os\nimport sys\n", "Once upon a time"]


@pytest.fixture(scope="module")
def cases():
    """Each case's prompts and sampling parameters."""
    encode = load_tokenizer(SMOL).encode
    filler = encode(SOURCE * 8).tolist()
    free = {"max_tokens": 24, "ignore_eos": True}
    return {
        "batch": ([encode(text).tolist() for text in OPENINGS], free),
        "chunked": ([encode(OPENINGS[0]).tolist(), filler[3 : 2 * TOKEN_BUDGET + 20]], free),
        "long": ([encode(OPENINGS[3]).tolist()], free | {"max_tokens": 80}),
        "copy": ([filler[:90]], free | {"max_tokens": 48}),
    }


@pytest.fixture(scope="module")
def plain(cases):
    with engines.running(ENGINE) as engine:
        return {name: engine.generate(prompts, **params) for name, (prompts, params) in cases.items()}


@pytest.fixture(scope="module")
def stubs():
    with tempfile.TemporaryDirectory(prefix="agspec-") as folder:
        yield Stubs(Path(folder))


@pytest.fixture(scope="module")
def engine(plain, stubs):
    """Starts after the plain engine has stopped, and before any sidecar."""
    with engines.running(ENGINE | {"spec_tokens": 64}, stubs.socket) as running:
        yield running


@pytest.fixture
def decode(engine, cases, plain, stubs):
    def run(name, shape):
        prompts, params = cases[name]
        return drafts.check(engine, stubs, prompts, plain[name], shape, **params)

    return run


def default_width(llm):
    from agspec_adapters.vllm import engine_arguments

    arguments = engine_arguments(model=SMOL, revision=llm.model_config.revision, kv_cache_memory_bytes=4 << 30)
    return arguments["speculative_config"]["num_speculative_tokens"]


def test_logits_do_not_narrow_drafts_where_they_take_nothing_from_the_cache(engine):
    assert engine.call(default_width) == 64


def test_the_longest_draft_is_accepted_whole(decode):
    counts, sidecar = decode("long", right)
    assert counts["accepted"] == counts["drafted"]
    assert max(length for step in sidecar.steps for length in step.verified_lens) == 64


def schedule_a_prompt_beside_long_drafts(llm, first, second):
    """Returns the tokens that each step gave the second prompt, and those it gave to drafts."""
    from vllm import SamplingParams

    engine = llm.llm_engine
    scheduler = engine.engine_core.engine_core.scheduler
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    schedule, steps = scheduler.schedule, []
    scheduler.schedule = lambda *arguments: steps.append(schedule(*arguments)) or steps[-1]
    engine.add_request("a", {"prompt_token_ids": first}, SamplingParams(temperature=0, max_tokens=70, ignore_eos=True))
    while not (steps and steps[-1].scheduled_spec_decode_tokens):
        engine.step()
    steps.clear()
    engine.add_request("b", {"prompt_token_ids": second}, params)
    for _ in range(3):
        engine.step()
    engine.abort_request(["a", "b"])
    del scheduler.schedule
    return [
        (
            sum(count for key, count in step.num_scheduled_tokens.items() if key.startswith("b")),
            sum(map(len, step.scheduled_spec_decode_tokens.values())),  # In the fast mode, the room for them.
        )
        for step in steps
    ]


def test_drafts_take_only_the_tokens_that_a_waiting_prompt_leaves(engine, cases, stubs):
    first, second = cases["chunked"][0]
    eventually(lambda: not engine.call(is_connected))
    with Scripted(lambda tokens, limit: [5] * limit).serving(stubs.engine_socket):
        eventually(lambda: engine.call(is_connected))
        steps = engine.call(schedule_a_prompt_beside_long_drafts, first, second[:150])
    chunk = TOKEN_BUDGET - 1
    assert steps[:2] == [(chunk, 0), (150 - chunk, 2 * chunk - 150)]


def test_steps_report_their_timing(decode, cases):
    _, sidecar = decode("long", lambda truth, chance: truth[:9])
    timing = sidecar.steps[3].timing
    assert (timing.requests, timing.drafting_requests, timing.drafted_tokens) == (1, 1, 9)
    assert timing.micros > 0
    assert len(cases["long"][0][0]) + 20 < timing.context_tokens < 80


def test_tokens_outside_the_vocabulary_never_reach_the_model(decode):
    counts, _ = decode("batch", lambda truth, chance: [chance.choice([VOCAB_SIZE, 2**32 - 1])])
    assert counts["bad drafts"] > 3
    assert counts["drafted"] == 0


def test_killing_the_sidecar_loses_no_request_and_a_new_one_drafts_again(engine, cases, plain, stubs):
    prompts, params = cases["copy"]
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(Session(stubs.socket))
        session.open_file("a.py", SOURCE * 3)
        params = params | {"extra_args": session.tag()["extra_body"]["vllm_xargs"]}

        def start():
            process = start_sidecar(stubs.socket, "--cap", "2")  # Short drafts make the request last.
            stack.callback(stop, process)
            assert session.wait_indexed(60)  # So it has learned the tokenizer from the engine.
            eventually(lambda: engine.call(is_connected))
            return process

        sidecar = start()
        request = engine.submit(prompts, **params)
        eventually(stubs.accepted, timeout_s=120)
        sidecar.kill()
        assert not request.done()
        assert request.result(900) == plain["copy"]
        with pytest.raises(grpc.RpcError):
            stubs.status()

        start()
        assert stubs.status().indexed_tokens > len(SOURCE.split())  # The client has sent its file again.
        assert engine.generate(prompts, **params) == plain["copy"]
        assert stubs.accepted() > 10


@pytest.mark.skipif("engines.uses_v2_runner()", reason="this release verifies sampled drafts correctly")
def test_no_drafts_run_beside_a_sampled_request_on_the_cpu_build(engine, cases, stubs):
    prompts, params = cases["batch"]
    eventually(lambda: not engine.call(is_connected))
    with Scripted(lambda tokens, limit: [5]).serving(stubs.engine_socket):
        eventually(lambda: engine.call(is_connected))
        before = engine.counts()["drafted"]
        outputs = engine.generate(prompts, **params, temperature=1, top_k=3)
        assert [len(output) for output in outputs] == [params["max_tokens"]] * len(prompts)
        assert engine.counts()["drafted"] == before


@pytest.mark.slow
def test_the_governor_holds_drafts_back_and_changes_no_token(folder, monkeypatch):
    arguments, free = tiny_models.arguments(folder), {"max_tokens": 240, "ignore_eos": True}
    with engines.running(arguments) as plain:
        expected = plain.generate([[3, 4, 5]], **free)
    monkeypatch.delenv("AGSPEC_GOVERNOR")
    with drafts.real_sidecar(folder) as sidecar, engines.running(arguments, sidecar.socket) as ours:
        with Session(sidecar.socket) as session:
            tags = session.tag()["extra_body"]["vllm_xargs"]
            for _ in range(8):
                assert ours.generate([[3, 4, 5]], **free, extra_args=tags) == expected
        status = sidecar.status()
        assert ours.counts()["accepted"] > 1000
    assert status.decode_seconds > 0
    assert status.speedup.low < status.speedup.ratio < status.speedup.high
