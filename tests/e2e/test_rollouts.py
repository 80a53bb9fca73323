"""What an RL or evaluation fleet does to an engine, on real vLLM with a real model."""

import json
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from agspec_adapters.vllm import engine_arguments
from agspec_cli.processes import start_sidecar, stop
from agspec_core.text.tokenizer import load_tokenizer
from harness import ROOT, SMOL, engines, eventually, servers
from harness.sidecars import Stubs

pytestmark = pytest.mark.vllm

ENGINE = {"model": SMOL, "max_model_len": 256, "kv_cache_memory_bytes": 1 << 28, "enable_sleep_mode": engines.ON_GPU}
LENGTH = 24
FREE = {"max_tokens": LENGTH, "ignore_eos": True}


def tags(group):
    return {"agspec_secret": secrets.token_hex(16), "agspec_group": group}


def logprobs(llm, prompt, extra_args=None):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, logprobs=2, extra_args=extra_args, **FREE)
    output = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0].outputs[0]
    return [each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)]


def update_weights(llm):
    """In place, as trainers do. A second call restores them."""
    llm.collective_rpc(lambda worker: worker.get_model().model.norm.weight.data[::3].neg_().numel())
    llm.reset_prefix_cache()


@pytest.fixture(scope="module")
def prompt():
    return load_tokenizer(SMOL).encode("Once upon a time").tolist()


@pytest.fixture(scope="module")
def plain(prompt):
    with engines.running(ENGINE) as engine:
        found = {"tokens": engine.generate([prompt], **FREE), "logprobs": engine.call(logprobs, prompt)}
        engine.call(update_weights)
        return found | {"updated": engine.generate([prompt], **FREE)}


@pytest.fixture(scope="module")
def fleet(plain):
    with tempfile.TemporaryDirectory(prefix="agspec-") as name:
        stubs = Stubs(Path(name))
        sidecar = start_sidecar(stubs.socket, "--cost", "light")
        # verl passes no argument whose value is false.
        merged = {key: value for key, value in engine_arguments(**ENGINE).items() if value is not False}
        try:
            with engines.running(merged, stubs.socket, merge=False) as engine:
                eventually(lambda: engine.call(engines.is_connected))
                yield engine, stubs
        finally:
            stop(sidecar)


@pytest.fixture
def group(fleet, prompt, plain):
    """One whose first rollout is done."""
    name = secrets.token_hex(16)
    assert fleet[0].generate([prompt], extra_args=tags(name), **FREE) == plain["tokens"]
    return name


def accepted_in(engine, action):
    before = engine.counts()["accepted"]
    return action(), engine.counts()["accepted"] - before


# These two come first, while no other engine runs.
@pytest.mark.slow
def test_the_example_runs():
    command = [sys.executable, ROOT / "examples/rollouts.py"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=400)
    drafted = [int(line.split()[2]) for line in shown.stdout.splitlines() if line.startswith("rollout ")]
    assert len(drafted) == 6
    assert drafted[2] > drafted[0]


@pytest.mark.slow
def test_token_ids_over_http_on_several_api_servers(folder, prompt):
    with servers.serving(folder, "--api-server-count", "2", "--tokens-only", "--agspec-cost", "light") as server:
        headers, replies = {"X-AgSpec-Group": secrets.token_hex(16)}, []
        for _ in range(4):
            body = {"token_ids": prompt, "sampling_params": FREE | {"temperature": 0}}
            reply = server.post("/inference/v1/generate", body, headers | {"X-Session-ID": secrets.token_hex(16)})
            replies.append(json.loads(reply)["choices"][0]["token_ids"])
        assert replies == [replies[0]] * 4
        status = server.sidecar.status()
        assert (status.sessions, status.untagged_requests, dict(status.ignored_groups)) == (4, 0, {})
        assert server.sidecar.accepted() > 2 * LENGTH


def test_a_rollout_drafts_from_its_own_group_alone(fleet, prompt, plain, group):
    engine, _ = fleet
    inside, outside = (
        accepted_in(engine, lambda each=each: engine.generate([prompt], extra_args=tags(each), **FREE))
        for each in (group, secrets.token_hex(16))
    )
    assert inside[0] == outside[0] == plain["tokens"]
    assert inside[1] > 0.7 * LENGTH > outside[1]


def test_a_salt_keeps_a_rollout_from_its_groups_text(fleet, prompt, plain, group):
    salted = [{"prompt_token_ids": prompt, "cache_salt": "a tenant"}]
    first, second = (
        accepted_in(fleet[0], lambda: fleet[0].generate(salted, extra_args=tags(group), **FREE)) for _ in range(2)
    )
    assert first[0] == second[0] == plain["tokens"]
    assert first[1] < 0.7 * LENGTH < second[1]


def test_drafted_tokens_have_the_plain_engines_logprobs(fleet, prompt, plain, group):
    found, accepted = accepted_in(fleet[0], lambda: fleet[0].call(logprobs, prompt, tags(group)))
    assert accepted > 0.7 * LENGTH
    assert found == pytest.approx(plain["logprobs"], abs=1e-3)


def test_each_of_n_samples_is_a_request_of_the_session(fleet, prompt, plain, group):
    engine, stubs = fleet
    params = FREE | {"n": 3, "temperature": 1, "top_k": 1, "extra_args": tags(group)}
    found, accepted = accepted_in(engine, lambda: engine.generate([prompt], **params))
    assert found == plain["tokens"] * 3
    eventually(lambda: stubs.status().recent_sessions[0].requests == 3)
    assert (accepted > LENGTH) == engines.uses_v2_runner()  # The older CPU build drafts beside no sampled request.


def test_after_a_weight_update_the_old_replies_are_only_wrong_drafts(fleet, prompt, plain, group):
    engine, _ = fleet
    assert plain["updated"] != plain["tokens"]
    engine.call(update_weights)
    try:
        assert [engine.generate([prompt], extra_args=tags(group), **FREE) for _ in range(2)] == [plain["updated"]] * 2
    finally:
        engine.call(update_weights)


def sleep_and_wake(llm):
    llm.sleep(level=1)
    llm.wake_up()


@pytest.mark.skipif(not engines.ON_GPU, reason="vLLM sleeps only on a GPU: see `make test-gpu`")
def test_drafts_go_on_after_sleep_and_wake(fleet, prompt, plain, group):
    engine, _ = fleet
    engine.call(sleep_and_wake)
    found, accepted = accepted_in(engine, lambda: engine.generate([prompt], extra_args=tags(group), **FREE))
    assert (found, accepted > 0.7 * LENGTH) == (plain["tokens"], True)


def test_a_group_that_cannot_be_used_is_counted(fleet, prompt):
    engine, stubs = fleet
    for extra_args in (tags("task-7"), {"agspec_group": secrets.token_hex(16)}):
        engine.generate([prompt], extra_args=extra_args, max_tokens=4)
    eventually(lambda: stubs.status().ignored_groups == {"malformed": 1, "no secret": 1})
