"""GDN layers with a single state for each request, and with the fall-back, through the Triton kernels of a GPU."""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from agspec_adapters import Session
from agspec_adapters.vllm import versions
from harness import drafts, engines, servers, tiny_models
from harness.forced import FORCING, choices_in, forced_along, gap, own_choices
from harness.sidecars import Stubs

pytestmark = [pytest.mark.vllm, pytest.mark.v2]

# Two cache groups of GDN layers. The interpreter's time goes by the number of heads and tiles.
SMALL = {
    "num_hidden_layers": 5,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"] * 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
SMALLEST = SMALL | {"num_hidden_layers": 3, "layer_types": SMALL["layer_types"][1:4]}
PROMPTS = [[3, 4, 5, 6, 7], list(range(100, 160))]
SCRIPT = random.Random(0).choices(range(256), k=250)
ROUNDING = 0.25 if engines.ON_GPU else 0.005  # A GPU has no GDN kernels for float32. Forced logits round to 0.001.
OURS = {"worker_cls": f"{FORCING}.AgSpecWorker"}


@pytest.fixture(autouse=True)
def needs_the_hooks():
    if not versions.has_single_state(versions.installed_version()):
        pytest.skip("needs vLLM 0.36")


@pytest.fixture
def unchecked(monkeypatch):
    """The self-check would hide a fault, and takes minutes in the interpreter."""
    monkeypatch.setenv("AGSPEC_SELF_CHECK", "0")


def hybrid(folder, shape):
    arguments, mtp = tiny_models.with_drafter(
        folder, "mtp", "gdn", **{"linear_num_key_heads": 2} if engines.ON_GPU else shape
    )
    return arguments | {"max_model_len": 512} | ({"dtype": "bfloat16"} if engines.ON_GPU else {}), mtp


def plainly(arguments, script):
    with engines.running(arguments | {"worker_cls": f"{FORCING}.PlainWorker"}) as engine:
        return engine.call(own_choices, PROMPTS, script)


@pytest.fixture(scope="module")
def model():
    """Its engine arguments, its MTP head, and plain decoding's choices along the script."""
    with tempfile.TemporaryDirectory() as folder:
        arguments, mtp = hybrid(Path(folder), SMALL)
        yield arguments, mtp, plainly(arguments, SCRIPT)


def knowing(shape):
    return drafts.knowing([prompt + SCRIPT for prompt in PROMPTS], shape)


def state_blocks(llm):
    """For each cache group of GDN layers: the tokens in a block, and a request's blocks for drafts."""
    groups = engines.core_of(llm).scheduler.kv_cache_manager.coordinator.single_type_managers
    return [(each.block_size, each.num_speculative_blocks) for each in groups if type(each).__name__ == "MambaManager"]


def abort_in_a_draft(llm):
    llm.llm_engine.add_request("aborted", {"prompt_token_ids": PROMPTS[1]}, forced_along(SCRIPT))
    for _ in range(4):
        engines.step(llm)
    llm.llm_engine.abort_request(["aborted"])


def go_on_from(llm, written):
    """A request whose prompt holds that much of the first one's output."""
    prompt = {"prompt_token_ids": PROMPTS[0] + SCRIPT[:written]}
    results = llm.generate([prompt], forced_along(SCRIPT[written:][:12]), use_tqdm=False)
    return results[0].num_cached_tokens, choices_in(results)


def longest_queries(llm):
    manager = engines.core_of(llm).model_executor.driver_worker.model_runner.cudagraph_manager
    return [manager.dispatch(2, 1 + length, None, 0, max_query_len=length).max_query_len for length in (16, 17)]


def test_without_prefix_caching_a_rejection_at_every_position_leaves_plain_decodings_logits(folder, unchecked, model):
    (arguments, _, expected), stubs, width = model, Stubs(folder), 29
    positions, rejected = itertools.count(), set()

    def wrong_at_each_position_in_turn(truth, chance):
        at = (width + 3 - next(positions)) % (width + 4)  # Beyond the width: no draft, and then no wrong token.
        rejected.add(at if at < len(truth) else None)
        return [token ^ (position == at) for position, token in enumerate(truth)] if at <= width else []

    with (
        knowing(wrong_at_each_position_in_turn).serving(stubs.engine_socket),
        engines.running(arguments | OURS | {"enable_prefix_caching": False}, stubs.socket) as engine,
    ):
        assert engine.call(engines.setup_of).width == width
        assert {spare for _, spare in engine.call(state_blocks)} == {0}
        assert engine.call(longest_queries) == [16, 30]  # Short drafts keep vLLM's fused kernel.
        assert gap(engine.call(own_choices, PROMPTS, SCRIPT), expected) < ROUNDING
        assert engine.counts()["accepted"] > 300
    assert rejected >= set(range(width))


@pytest.mark.skipif(engines.ON_GPU, reason="its blocks would be longer than the script")
def test_a_blocks_end_in_a_draft_a_prefix_hit_on_it_an_abort_and_preemption(folder, unchecked, model):
    (arguments, _, expected), stubs = model, Stubs(folder)
    arguments = arguments | OURS | {"enable_prefix_caching": True, "prefix_cache_retention_interval": None}
    sidecar = knowing(drafts.right)
    with sidecar.serving(stubs.engine_socket), engines.running(arguments, stubs.socket) as engine:
        ((block, _),) = set(engine.call(state_blocks))
        assert gap(engine.call(own_choices, PROMPTS[:1], SCRIPT), expected) < ROUNDING
        step_ends = itertools.accumulate(itertools.chain(*(step.token_counts for step in sidecar.steps)))
        assert block - len(PROMPTS[0]) + 1 not in step_ends  # So the block ended inside a draft.
        cached, choices = engine.call(go_on_from, block)
        assert cached == block
        assert gap(choices, expected[block:]) < ROUNDING
        engine.call(abort_in_a_draft)
        assert gap(engine.call(own_choices, PROMPTS[1:], SCRIPT[:60]), expected[len(SCRIPT) :]) < ROUNDING
    crowded = arguments | {"num_gpu_blocks_override": 12, "max_model_len": 320}
    with sidecar.serving(stubs.engine_socket), engines.running(crowded, stubs.socket) as engine:
        assert gap(engine.call(own_choices, PROMPTS, SCRIPT), expected) < ROUNDING
        counts = engine.counts()
    assert counts["preemptions"] > 0
    assert counts["accepted"] > 300


def test_with_tensor_parallelism(folder, monkeypatch, unchecked):
    engines.allow_two_ranks(monkeypatch)
    arguments, stubs = hybrid(folder, SMALLEST | {"linear_num_key_heads": 2})[0], Stubs(folder)
    arguments |= {"tensor_parallel_size": 2, "enforce_eager": True}
    expected = plainly(arguments, SCRIPT[:50])
    sidecar = knowing(drafts.ragged_and_partly_wrong)
    with sidecar.serving(stubs.engine_socket), engines.running(arguments | OURS, stubs.socket) as engine:
        assert {spare for _, spare in engine.call(state_blocks)} == {0}
        assert gap(engine.call(own_choices, PROMPTS, SCRIPT[:50]), expected) < ROUNDING
        assert engine.counts()["accepted"] > 30


def gaps_for_every_count(llm):
    import torch

    from agspec_adapters.vllm.patches.single_state import check, layout

    layer = layout.gdn_layers(engines.core_of(llm).model_executor.driver_worker.model_runner)[0]
    with torch.inference_mode():
        return [check.Trial(layer, length, range(1, length + 1)).gap() for length in (2, 3, 16)]


@pytest.mark.parametrize(
    ("conv_layout", "dtype"), [pytest.param("SD", "float32", marks=pytest.mark.short), ("DS", "float16")]
)
def test_the_commit_gives_vllms_own_states_for_every_count(folder, monkeypatch, unchecked, conv_layout, dtype):
    """The state is in float32, as in Qwen3.5. By default vLLM's CPU platform gives it that only with AVX-512."""
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", conv_layout)
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 40}
    arguments = {"dtype": dtype, "enforce_eager": True, "mamba_ssm_cache_dtype": "float32"} | hybrid(
        folder, SMALLEST | (heads if dtype == "float16" else {})
    )[0]
    with engines.running(arguments, Stubs(folder).socket) as engine:
        assert max(engine.call(gaps_for_every_count)) < (0.01 if engines.ON_GPU else 1e-5)


def test_a_state_in_16_bits_is_off_by_one_more_rounding(folder, unchecked):
    """The commit goes on from the state that was saved after a step's first token, where vLLM keeps it in float32."""
    arguments = {"dtype": "float16", "enforce_eager": True, "mamba_ssm_cache_dtype": "float16"}
    with engines.running(arguments | hybrid(folder, SMALLEST)[0], Stubs(folder).socket) as engine:
        assert max(engine.call(gaps_for_every_count)) < (0.01 if engines.ON_GPU else 2**-11)


@pytest.mark.parametrize(
    ("fault", "width", "spare", "said"),
    [
        (None, 7, 0, ""),
        ("no_commit", 4, 4, "from vLLM's own layout in a step of 2 tokens"),
        ("slow_commit", 4, 4, "times as long as vLLM's own layout"),
        ("gates_not_kept", 0, 0, "no retrieval, because of the self-check: with drafts"),
    ],
)
def test_an_engine_that_cannot_start_again_steps_down_by_itself(folder, monkeypatch, fault, width, spare, said):
    arguments, stubs = hybrid(folder, SMALLEST)[0] | {"enable_prefix_caching": True, "max_num_seqs": 2}, Stubs(folder)
    expected = plainly(arguments, SCRIPT[:80])
    monkeypatch.setenv("AGSPEC_CAP", "7")
    if fault:
        monkeypatch.setenv("AGSPEC_TEST_FAULT", fault)
    sidecar = knowing(drafts.ragged_and_partly_wrong)
    with sidecar.serving(stubs.engine_socket), engines.running(arguments | OURS, stubs.socket) as engine:
        setup = engine.call(engines.setup_of)
        assert (setup.width, {each for _, each in engine.call(state_blocks)}) == (width, {spare})
        assert said in setup.stepped_down
        assert gap(engine.call(own_choices, PROMPTS, SCRIPT[:80]), expected) < ROUNDING
        assert (engine.counts()["accepted"] > 30) == bool(width)


@pytest.mark.skipif(engines.ON_GPU, reason="it compares tokens, which takes float32")
def test_serve_starts_it_again_with_replayssm(folder):
    arguments = hybrid(folder, SMALLEST)[0]
    small = "--max-num-seqs", "2", "--kv-cache-memory-bytes", str(2 << 20)  # Too small for a state for each token.
    free = {"max_tokens": 30, "ignore_eos": True}
    with engines.running(arguments) as engine:
        (expected,) = engine.generate(PROMPTS[:1], **free)
    with (
        servers.serving_tiny(folder, arguments, *small, AGSPEC_TEST_FAULT="no_commit") as server,
        Session(server.sidecar.socket) as session,
    ):
        for _ in range(2):
            body = {"prompt": PROMPTS[0], "return_token_ids": True} | free | session.tag()["extra_body"]
            assert json.loads(server.post("/v1/completions", body))["choices"][0]["token_ids"] == expected
        assert server.sidecar.accepted() > 10
        (setup,) = server.sidecar.status().engine_setups
    assert (setup.width, setup.width_reason, setup.graphs) == (7, "the most for vLLM's ReplaySSM", "ragged")
    assert "from vLLM's own layout" in setup.stepped_down
    assert server.log.read_text().count("starting it with --agspec-no-single-state") == 1


_COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from agspec_adapters.vllm.patches.single_state import kernels

sizes = dict(CONV_STRIDE=1 << 21, CHANNEL_STRIDE=1, ROW_STRIDE=10240, STATE_STRIDE=1 << 20, TAPS=4, KEY_HEADS=16,
             HEADS=48, K=128, V=128, BETA_SCALE=1.0, TILE_K=128, TILE_V=32, CHANNELS=10240, TILE=1024,
             STATE_ALIGNMENT=8)
types = dict.fromkeys(["convs", "weights", "dt_biases", "gates"], "*bf16") | dict.fromkeys(sizes, "constexpr")
types |= dict(offsets="*i64", states="*fp32", a_logs="*fp32", first_row="i32", block_size="i32")
for kernel in kernels.advance_states, kernels.shift_convs:
    signature = {name: types.get(name, "*i32") for name in kernel.arg_names}
    source = ASTSource(kernel, signature, {name: sizes[name] for name in signature if name in sizes})
    print(len(triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]))
"""


def test_the_kernels_compile_for_an_h100_at_the_sizes_of_qwens_27b(folder):
    """The interpreter takes code that the compiler does not."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    printed = subprocess.check_output([sys.executable, "-c", _COMPILE], env=environment, text=True)
    assert min(map(int, printed.split()[-2:])) > 1000
