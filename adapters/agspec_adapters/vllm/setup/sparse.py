"""Sparse attention reads only a part of a long context: the best `index_topk` entries, or the current chunk."""

from typing import Any

_INDEXER_BYTES = 1.75 * 4  # Each entry that a token scores takes a float32, and working copies of it.


def full_context_len(model_config: Any) -> int:
    """Returns the longest context that a sparse model still reads whole, or 0 for a model that always does."""
    text = model_config.hf_text_config
    chosen_tokens = (getattr(text, "index_topk", None) or 0) * _tokens_per_entry(text)
    return max(chosen_tokens, getattr(text, "attention_chunk_size", None) or 0)


def indexer_bytes(model_config: Any) -> float:
    """Returns the bytes that vLLM keeps free for each token of a decoding step, to score the longest context."""
    text = model_config.hf_text_config
    if not getattr(text, "index_topk", None):
        return 0
    return float(_INDEXER_BYTES * model_config.max_model_len / _tokens_per_entry(text))


def _tokens_per_entry(text_config: Any) -> int:
    """DeepSeek V4 compresses its context, and its indexer scores the entries that are compressed least."""
    rates = getattr(text_config, "compress_ratios", None) or getattr(text_config, "compress_rates", {}).values()
    return min((int(rate) for rate in rates if rate), default=1)
