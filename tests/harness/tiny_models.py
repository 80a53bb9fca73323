"""Tiny random models of today's architectures. A small vocabulary keeps Triton's interpreter fast."""

import json
import shutil
from pathlib import Path

import tokenizers

from agspec_core.text.tokenizer import tokenizer_file

VOCAB_SIZE = 288
END_TOKEN, IMAGE_TOKEN = 256, 257
LETTERS = list(range(64, 90))  # The tokens for a to z.
_DENSE = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": END_TOKEN,
    "eos_token_id": END_TOKEN,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
CONFIGS = {
    "dense": _DENSE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "moe": _DENSE | _EXPERTS | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": 4},
    "gdn": _DENSE
    | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 64,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    "mla": {key: value for key, value in _DENSE.items() if key != "head_dim"}
    | _EXPERTS
    | {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "first_k_dense_replace": 2,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        # As DeepSeek's models have. Without it, vLLM's CPU kernel rotates the wrong numbers, also with no drafts.
        "rope_parameters": {"rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": 2048},
    },
    "window": _DENSE
    | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "intermediate_size": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "mamba2": _DENSE
    | {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "num_hidden_layers": 3,
        "hybrid_override_pattern": "M*-",
        "mamba_num_heads": 2,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "conv": _DENSE
    | {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "conv_L_cache": 3,
        "conv_dim": 128,
        "block_dim": 128,
        "block_auto_adjust_ff_dim": False,
    },
    "image": {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "image_token_index": IMAGE_TOKEN,
        "text_config": _DENSE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
        "vision_config": {
            "model_type": "clip_vision_model",
            "image_size": 32,
            "patch_size": 8,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
    },
}
_ONE_HEAD = {"num_nextn_predict_layers": 1}
# What each model needs in order to have an MTP head. gpt-oss and LFM2 have none.
MTP_HEADS = {
    "dense": _ONE_HEAD | {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2"},
    "moe": _ONE_HEAD
    | {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "first_k_dense_replace": 0,
    },
    "gdn": {"mtp_num_hidden_layers": 1},
    "mamba2": _ONE_HEAD | {"mtp_hybrid_override_pattern": "*"},
    "mla": _ONE_HEAD
    | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "n_group": 1, "topk_group": 1},
}
_IMAGE_FILES = {
    "preprocessor_config.json": {"image_processor_type": "CLIPImageProcessor", "size": 32, "crop_size": 32},
    "processor_config.json": {
        "processor_class": "LlavaProcessor",
        "patch_size": 8,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    },
}


def _tokenizer():
    """A token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<image>", *(f"<{n}>" for n in range(IMAGE_TOKEN + 1, VOCAB_SIZE))])
    return tokenizer


def write(folder, name, **overrides):
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "config.json": CONFIGS[name] | overrides,
        "tokenizer.json": json.loads(_tokenizer().to_str()),
        "tokenizer_config.json": {"eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for file, content in (files | (_IMAGE_FILES if name == "image" else {})).items():
        (folder / file).write_text(json.dumps(content))
    return str(folder)


def arguments(folder, name="dense", **overrides):
    return {
        "model": write(folder / name, name, **overrides),
        "load_format": "random",
        "worker_extension_cls": "harness.extension.Extension",
        "max_model_len": 256,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 1 << 27,
        "gpu_memory_utilization": 0.02,  # vLLM only checks that so much is free. Many tests may share a GPU.
    }


# Kimi K2's rule for splitting text, which intersects character classes and sets Han apart.
_UPPER, _LOWER = (rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORDS = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*"))
_KIMI_PATTERN = "|".join(
    [r"[\p{Han}]+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
)


def use_tiktoken(model, vocab_size):
    """Replaces a model's tokenizer with one like Kimi's, over the first of Tekken's pieces."""
    folder = Path(model)
    (folder / "tokenizer.json").unlink()
    shutil.copy(Path(__file__).with_name("tiktoken_tokenizer.py"), folder)
    pieces = [each["token_bytes"] for each in json.loads(tokenizer_file("tekken").read_text())["vocab"]]
    (folder / "ranks.json").write_text(json.dumps({"pattern": _KIMI_PATTERN, "pieces": pieces[: vocab_size - 1]}))
    auto_map = {"AutoTokenizer": ["tiktoken_tokenizer.TiktokenTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "[EOS]", "auto_map": auto_map}))


def write_lora(folder):
    """A random adapter for the dense model."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    folder.mkdir()
    stems = [f"base_model.model.model.layers.{layer}.self_attn.o_proj" for layer in range(2)]
    shapes = {"lora_A": (8, 128), "lora_B": (128, 8)}
    weights = {f"{stem}.{name}.weight": torch.randn(shape) / 4 for stem in stems for name, shape in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}))
    return str(folder)


def with_drafter(folder, method, target="dense", **overrides):
    """A model's engine arguments, and the speculative configuration of a random drafter for it, 3 deep."""
    speculation = {"method": method, "num_speculative_tokens": 3}
    if method == "mtp":
        return arguments(folder, target, **MTP_HEADS[target] | overrides), speculation
    if method == "eagle":  # It reads only the last hidden state, as MTP does, and so fits any model.
        speculation["model"] = write(folder / "drafter", "dense", num_hidden_layers=1)
        return arguments(folder, target, **overrides), speculation
    qwen = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    drafters = {
        "eagle3": {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": VOCAB_SIZE},
        "dflash": qwen
        | {
            "architectures": ["DFlashDraftModel"],
            "block_size": 4,
            "num_target_layers": 8,
            "dflash_config": {"mask_token_id": VOCAB_SIZE - 1, "target_layer_ids": [1, 3, 5]},
        },
        "draft_model": qwen,
    }
    speculation["model"] = write(folder / "drafter", "dense", num_hidden_layers=1, **drafters[method] | overrides)
    return arguments(folder, target, num_hidden_layers=8, **qwen | overrides), speculation
