"""A two-layer model with random weights and Devstral's vocabulary, for replies that are forced.

On two CPU cores it takes about as long per token as a large model does on a GPU. Unlike a GPU, it
pays noticeably for each drafted token.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from agspec_core.tokenizer import tokenizer_file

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


def write_model(folder: Path, **overrides: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_CONFIG | overrides))
    return folder


def engine_arguments(folder: Path) -> dict[str, Any]:
    shutil.copy(tokenizer_file("tekken"), write_model(folder) / "tekken.json")
    return {
        "model": str(folder),
        "load_format": "dummy",
        "tokenizer_mode": "mistral",
        "dtype": "float32",
        "enforce_eager": True,
        "kv_cache_memory_bytes": 4 << 30,
        "worker_cls": "forcing.ForcingWorker",
    }
