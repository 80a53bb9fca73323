"""The width that `engine_arguments` chooses, checked against vLLM's own configuration. No engine starts."""

import copy
import math
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from agspec_adapters.vllm import engine_arguments, versions
from agspec_adapters.vllm.setup.flags import REASONS_KEY
from agspec_adapters.vllm.versions import installed_version
from harness import engines, tiny_models

pytestmark = [pytest.mark.vllm, pytest.mark.v2, pytest.mark.short]

GIB = 1 << 30
WIDE = {"vocab_size": 131072, "dtype": "bfloat16"}
# The recurrent layers of Qwen3.5-35B-A3B.
QWEN = {
    "num_hidden_layers": 40,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
}
NEMOTRON = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*",
    "mamba_num_heads": 4,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 1,
}


def _choose(name, overrides, yours, environment):
    """Returns the merged arguments, and by vLLM's sizing what one request keeps in a recurrent layer."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import ModelRegistry
    from vllm.usage.usage_lib import UsageContext

    def layer_bytes(config):
        model, _ = ModelRegistry.resolve_model_cls(config.model_config.architecture, model_config=config.model_config)
        states = zip(
            model.get_mamba_state_shape_from_config(config),
            model.get_mamba_state_dtype_from_config(config),
            strict=False,
        )
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in states) * (1 + config.num_speculative_tokens)

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, environment):
        yours = {"model": tiny_models.write(Path(folder), name, **overrides), "kv_cache_memory_bytes": GIB} | yours
        merged = engine_arguments(**yours)
        yours["kv_transfer_config"] = merged["kv_transfer_config"] = None  # Only `vllm.LLM` takes a dict.
        for context in UsageContext.LLM_CLASS, UsageContext.OPENAI_API_SERVER:
            config = EngineArgs(**copy.deepcopy(merged)).create_engine_config(context)
        extra = (
            layer_bytes(config)
            - layer_bytes(
                EngineArgs(**yours | {"spec_tokens": None, "speculative_config": None}).create_engine_config()
            )
            if name == "gdn"
            else 0
        )
    return merged, extra


@pytest.fixture(scope="module")
def choose():
    with engines.process() as pool:

        def run(name="dense", overrides=(), environment=(), **yours):
            merged, run.extra_state = pool.submit(_choose, name, dict(overrides), yours, environment).result(300)
            run.merged, run.reason = merged, merged["additional_config"][REASONS_KEY]["width"]
            return merged["speculative_config"]["num_speculative_tokens"]

        yield run


def test_a_hybrid_models_states_take_at_most_a_tenth_of_the_cache(choose):
    width = choose("gdn", QWEN, kv_cache_memory_bytes=200 * GIB)
    taken = 32 * 30 * choose.extra_state
    assert taken <= 20 * GIB < taken * (width + 2) / width
    assert "10% of the cache" in choose.reason


def test_the_width_is_never_below_four_nor_above_a_hybrid_models_kernels(choose):
    assert choose("gdn", QWEN, kv_cache_memory_bytes=20 * GIB) == 4
    assert choose("gdn", QWEN, kv_cache_memory_bytes=20 * GIB, max_num_seqs=1) == 15
    assert choose("gdn", QWEN, kv_cache_memory_bytes=20 * GIB, spec_tokens=32) == 32


def test_grammar_masks_count_where_they_are_on_the_device(choose):
    # 16 MiB a position, and a little for its cache blocks, within 512 MiB.
    width = choose(overrides=WIDE, max_num_seqs=1024, max_num_batched_tokens=8192, kv_cache_memory_bytes=5 * GIB)
    assert width == (31 if installed_version() < "0.36" else 64)


def test_the_logits_of_the_largest_step_count(choose):
    # 24 MiB a position beyond the fourth for 32 requests, until their drafts fill the largest graph.
    assert choose(overrides=WIDE, max_num_seqs=32, kv_cache_memory_bytes=5 * GIB) == 64
    assert choose(overrides=WIDE, max_num_seqs=32, kv_cache_memory_bytes=5 * GIB, enforce_eager=True) in (24, 25)


def test_without_a_size_the_cache_is_estimated_from_the_device(choose):
    assert choose(kv_cache_memory_bytes=None) == 64


def test_replayssm_gets_the_width_that_its_buffer_holds(choose):
    assert choose(overrides=NEMOTRON, use_replayssm=True, replayssm_buffer_len=12) == 11
    with pytest.raises(ValueError, match="replayssm-buffer-len"):
        choose(overrides=NEMOTRON, use_replayssm=True, replayssm_buffer_len=4)
    with pytest.raises(ValueError, match="ReplaySSM for GDN"):
        choose("gdn", use_replayssm=True, spec_tokens=8)
    if installed_version() >= "0.36":
        assert choose("gdn", use_replayssm=True) == 7


# The rig stands in for a GPU's recurrent kernels in float16, and not in bfloat16.
AS_ON_A_GPU = {"dtype": "float16", "kv_cache_memory_bytes": 13 * GIB}
WITHOUT_SINGLE_STATE = {"AGSPEC_SINGLE_STATE": "0"}
needs_the_latest = pytest.mark.skipif(
    not (engines.uses_v2_runner() and installed_version() >= "0.36"), reason="needs vLLM 0.36"
)


@needs_the_latest
def test_gdn_layers_get_a_single_state_or_else_replayssm(choose):
    assert (choose("gdn", QWEN, **AS_ON_A_GPU), choose.merged.get("use_replayssm")) == (29, None)
    assert "single state" in choose.reason
    assert 15 < choose("gdn", QWEN, dtype="float16", kv_cache_memory_bytes=4 * GIB) < 29  # Its conv rows count.
    assert (choose("gdn", QWEN, WITHOUT_SINGLE_STATE, **AS_ON_A_GPU), choose.merged["use_replayssm"]) == (7, True)
    assert choose("gdn", QWEN, {"AGSPEC_STEP_DOWN": "width"}, **AS_ON_A_GPU) == 4
    assert not choose.merged.get("use_replayssm")


@needs_the_latest
@pytest.mark.parametrize(
    ("overrides", "yours", "width"),
    [
        ({}, {"use_replayssm": False}, 4),
        ({}, {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}}, 4),
        ({}, {"replayssm_buffer_len": 1024}, 4),
        ({"linear_allow_neg_eigval": True}, {}, 4),
        ({"mtp_num_hidden_layers": 1}, {"speculative_config": {"method": "mtp", "num_speculative_tokens": 8}}, 8),
        ({}, {"max_num_seqs": 1}, 15),  # Here vLLM's own layout is the wider.
    ],
)
def test_replayssm_is_not_chosen_where_it_would_fail_or_narrow(choose, overrides, yours, width):
    assert choose("gdn", QWEN | overrides, WITHOUT_SINGLE_STATE, **AS_ON_A_GPU | yours) == width
    assert not choose.merged.get("use_replayssm")


@needs_the_latest
def test_prefill_and_decode_get_one_width_whatever_their_memory_and_steps_down(choose):
    apart = AS_ON_A_GPU | {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}}
    assert [choose("gdn", QWEN, **apart, max_num_seqs=count) for count in (1, 256)] == [4, 4]
    assert "each side" in choose.reason
    for step in ("width", "retrieval"):
        assert choose("gdn", QWEN, {"AGSPEC_CAP": "9", "AGSPEC_STEP_DOWN": step}, **apart) == 9


@needs_the_latest
def test_mamba_2_gets_replayssm_only_if_the_user_asks(choose):
    large = NEMOTRON | {"mamba_num_heads": 256}
    assert (choose(overrides=large, **AS_ON_A_GPU), choose.merged.get("use_replayssm")) == (4, None)
    assert choose(overrides=large, **AS_ON_A_GPU, use_replayssm=True) == 15


def _choose_on_an_untested_release(*arguments):
    with mock.patch.object(versions, "_TESTED", ((0, 32),)):
        return _choose(*arguments)


@needs_the_latest
def test_an_untested_release_gets_neither_the_single_state_nor_replayssm():
    with engines.process() as pool:
        merged, _ = pool.submit(_choose_on_an_untested_release, "gdn", QWEN, AS_ON_A_GPU, {}).result(300)
    assert (merged["speculative_config"]["num_speculative_tokens"], merged.get("use_replayssm")) == (4, None)


def test_the_scores_of_sparse_attentions_indexer_count(choose):
    sparse = {"max_position_embeddings": 163_840, "rope_parameters": None, "index_topk": 2048}
    yours = {"max_num_batched_tokens": 1 << 18, "kv_cache_memory_bytes": 40 * GIB}
    assert choose("mla", sparse, **yours, max_num_seqs=1024) == 4
    assert "a lower --max-num-seqs" in choose.reason
    # For each position: 128 request slots and 163,840 scores of 7 bytes, which is 140 MiB.
    assert choose("mla", sparse, **yours, max_num_seqs=128) == 29
    assert choose("mla", sparse | {"compress_ratios": [0, 128, 4]}, **yours, max_num_seqs=128) == 64


def test_mla_gets_the_default_unless_tritons_workspace_is_in_the_way(choose):
    long = {"max_position_embeddings": 131_072, "rope_parameters": None}
    yours = {"max_num_seqs": 64, "max_num_batched_tokens": 1 << 18, "kv_cache_memory_bytes": 20 * GIB}
    assert choose("mla", long, **yours) == 64
    # For each position: 64 request slots, 4 heads, 256 splits and 513 floats, which is 128 MiB.
    assert choose("mla", long, **yours, attention_backend="TRITON_MLA") == 15


@pytest.mark.parametrize(
    ("limits", "width", "added"),
    [
        ({"max_num_seqs": 1024, "max_num_batched_tokens": 8192}, 7, {}),
        ({"max_num_seqs": 16, "max_num_batched_tokens": 8192}, 64, {}),
        ({"max_num_batched_tokens": 512}, 4, {"max_num_seqs": 102}),
        ({"max_num_seqs": 1000}, 4, {"max_num_batched_tokens": 5000}),
        ({"max_num_seqs": 512, "spec_tokens": 64}, 64, {"max_num_batched_tokens": 512 * 65}),
    ],
)
def test_lora_fits_the_batch_limits_or_moves_one_that_was_not_set(choose, limits, width, added):
    assert choose(enable_lora=True, **limits) == width
    assert {
        name: choose.merged[name] for name in choose.merged if name.startswith("max_") and name not in limits
    } == added


def test_lora_with_limits_that_leave_no_room_is_refused(choose):
    with pytest.raises(ValueError, match="at least 5 times --max-num-seqs"):
        choose(enable_lora=True, max_num_seqs=256, max_num_batched_tokens=512)


def test_what_vllm_does_not_let_speculate_is_refused_with_its_reason(choose):
    qwen4 = {"architectures": ["Qwen4ExpForCausalLM"], "model_type": "qwen4_exp_text"}
    with pytest.raises(ValueError, match="only its native MTP"):
        choose("gdn", qwen4)
