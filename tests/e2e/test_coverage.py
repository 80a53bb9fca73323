"""A model gets drafts only if the random-traffic test or the self-check runs its kinds of layer."""

import json
import subprocess

import pytest

from harness import BIN, drafts, engines, servers, tiny_models
from harness.sidecars import Scripted, Stubs

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

# Llama 4 attends within chunks, which the random-traffic test does not run.
CHUNKED = {
    "architectures": ["Llama4ForCausalLM"],
    "model_type": "llama4_text",
    "attention_chunk_size": 128,
    "moe_layers": [],
    "interleave_moe_layer_step": 0,
    "intermediate_size_mlp": 256,
    "no_rope_layers": [1, 0],
}
FREE = {"max_tokens": 12, "ignore_eos": True}


@pytest.fixture
def arguments(folder, monkeypatch):
    monkeypatch.setenv("AGSPEC_CAP", "7")
    return tiny_models.arguments(folder, **CHUNKED)


@pytest.mark.parametrize(
    ("settings", "is_drafted"),
    [
        ({"AGSPEC_SELF_CHECK": "0"}, False),
        ({"AGSPEC_SELF_CHECK": "0", "AGSPEC_ALLOW_UNCHECKED": "1"}, True),
        pytest.param({}, True, marks=pytest.mark.v2),
    ],
)
def test_an_untested_layer_needs_the_self_check_or_the_setting(folder, monkeypatch, arguments, settings, is_drafted):
    for name, value in (settings | {"AGSPEC_TEST_MAY_STEP_DOWN": "1"}).items():
        monkeypatch.setenv(name, value)
    with engines.running(arguments, Stubs(folder).socket) as engine:
        said = engine.call(engines.setup_of).stepped_down
        _, counts = drafts.decode(engine, Stubs(folder), Scripted(lambda tokens, limit: [5]), [[3, 4]], **FREE)
    assert bool(counts["drafted"]) == is_drafted
    assert ("nothing has checked (ChunkedLocalAttention on " in said) != is_drafted


def test_serve_runs_vllm_with_the_users_own_arguments_and_says_why(folder, arguments):
    with servers.serving_tiny(folder, arguments, "--worker-cls", "auto", AGSPEC_SELF_CHECK="0") as server:
        reply = json.loads(server.post("/v1/completions", {"prompt": [3, 4]} | FREE))
        metrics = servers.LOOPBACK.open(f"{server.url}/metrics").read().decode()
        command = [BIN / "agspec-sidecar", "status", "--socket", server.sidecar.socket]
        status = " ".join(subprocess.check_output(command, text=True).split())
    assert reply["usage"]["completion_tokens"] == 12
    assert "vllm:spec_decode" not in metrics
    assert "no retrieval, because of layers that nothing has checked" in status
    assert "AGSPEC_ALLOW_UNCHECKED=1" in status
    assert server.log.read_text().count("starting it with") == 1
