"""Models with random weights and Devstral's vocabulary. The benchmark forces their logits to write logged replies.

`stand-in` has two layers. On two CPU cores it takes about as long per token as a large model does on a GPU. Unlike a
GPU, it pays noticeably for each drafted token. The others have the shapes of real models, and need a GPU.
"""

import json
import shutil
from pathlib import Path
from typing import Any

_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "vocab_size": 131072,
    "max_position_embeddings": 131072,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_NOT_SHAPES = ("architectures", "model_type")
_REAL = {"head_dim": 128, "num_attention_heads": 32, "tie_word_embeddings": False}
MODELS: dict[str, dict[str, Any]] = {
    "stand-in": {},
    # Devstral Small.
    "24b": _REAL | {"num_hidden_layers": 40, "hidden_size": 5120, "intermediate_size": 32768, "num_key_value_heads": 8},
    # Qwen3-Coder-30B-A3B.
    "30b-a3b": _REAL
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}


def write_model(folder: Path, **overrides: Any) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_CONFIG | overrides))
    return folder


def write_drafter(folder: Path, model: Path) -> dict[str, Any]:
    """Writes a one-layer EAGLE head, which costs what an MTP module does, and returns its `speculative_config`."""
    config = json.loads((model / "config.json").read_text())
    shapes = {key: config[key] for key in (*_CONFIG, "head_dim") if key in config and key not in _NOT_SHAPES}
    write_model(folder, **shapes | {"num_hidden_layers": 1})
    return {"method": "eagle", "model": str(folder), "num_speculative_tokens": 3}


def engine_arguments(folder: Path, name: str, *, on_gpu: bool) -> dict[str, Any]:
    """Writes the model, and returns its engine arguments. On a GPU, all that bears on speed keeps vLLM's default."""
    from agspec_core.text.tokenizer import tokenizer_file  # The import is late because `--help` imports this module.

    shutil.copy(tokenizer_file("tekken"), write_model(folder, **MODELS[name]) / "tekken.json")
    common = {"model": str(folder), "load_format": "dummy", "tokenizer_mode": "mistral"}
    if on_gpu:
        return common | {"dtype": "bfloat16"}
    return common | {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 4 << 30}
