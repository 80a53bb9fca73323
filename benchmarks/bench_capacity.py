"""Counts the long requests of Qwen3.6-27B that fit one H100, by vLLM's accounting. No step runs.

This needs the CPU rig (tests/rig), which runs vLLM's GPU code path on a CPU.
"""

import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from agspec_adapters.vllm import engine_arguments

_REQUEST_TOKENS = 32_000
_CACHE_BYTES = 13 << 30  # This is AgSpec's estimate of what 52 GiB of weights leave of an H100.
_BATCH_TOKENS = 8192
_GATE_BYTES = 48 * 2 * 48 * 2  # AGSPEC_SINGLE_STATE keeps these per token: layers * gates * heads * bytes.
_MTP = {"method": "mtp", "num_speculative_tokens": 3}
# The configuration is the model's own, except for the widths that bear only on its weights.
_CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 96,
    "intermediate_size": 96,
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "num_hidden_layers": 64,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "mtp_num_hidden_layers": 1,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
}


class Setup(NamedTuple):
    with_agspec: bool
    variables: dict[str, str]
    arguments: dict[str, Any]


SETUPS = {
    "plain": Setup(False, {}, {}),
    "AgSpec": Setup(True, {}, {}),
    "MTP": Setup(False, {}, {"speculative_config": _MTP}),
    "MTP and AgSpec": Setup(True, {}, {"speculative_config": _MTP}),
    "AgSpec, on ReplaySSM": Setup(True, {"AGSPEC_SINGLE_STATE": "0"}, {}),
    "AgSpec, a state a token": Setup(True, {"AGSPEC_SINGLE_STATE": "0"}, {"use_replayssm": False}),
}


def measure(model: str, name: str) -> dict[str, float]:
    setup = SETUPS[name]
    os.environ.update(setup.variables, AGSPEC_SELF_CHECK="0", VLLM_LOGGING_LEVEL="ERROR")
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
    from vllm.v1.engine import core
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    from agspec_adapters.vllm.setup.recurrent import uses_single_state

    arguments = setup.arguments | {
        "model": model,
        "dtype": "float16",  # This type is as large as bfloat16, in which Triton's interpreter cannot compute.
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": True,
        "max_model_len": _REQUEST_TOKENS,
        "max_num_batched_tokens": _BATCH_TOKENS,
        "kv_cache_memory_bytes": _CACHE_BYTES,
        "gpu_memory_utilization": 0.02,
    }
    config = EngineArgs(**engine_arguments(**arguments) if setup.with_agspec else arguments).create_engine_config()
    executor = UniProcExecutor(config)
    layers = executor.get_kv_cache_layer_configs()
    core.resolve_kv_cache_layout(config, executor.get_supported_kv_cache_layouts(), list(layers[0].values()))
    left = _CACHE_BYTES
    if setup.with_agspec and uses_single_state(config):
        left -= _BATCH_TOKENS * _GATE_BYTES
    cache, _ = core.plan_kv_cache(config, layers, [left], core.get_global_kv_cache_groups(config, layers))
    return {
        "width": config.num_speculative_tokens,
        "block": config.cache_config.block_size,
        "requests": get_max_concurrency_for_kv_cache_config(config, cache),
    }


def main() -> None:
    found = {}
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(_CONFIG))
        for name in SETUPS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found[name] = pool.submit(measure, model, name).result()
    table = Table("", "width", "tokens a block", f"requests of {_REQUEST_TOKENS:,}", "of plain")
    for name, each in found.items():
        fraction = each["requests"] / found["plain"]["requests"]
        table.add_row(name, str(each["width"]), str(each["block"]), f"{each['requests']:.2f}", f"{fraction:.1%}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
