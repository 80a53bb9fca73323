"""The texts of the self-check's requests, and their blocks of the cache."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.warmup import _warmup_block_counter
from vllm.v1.worker.gpu_worker import _min_across_ranks

from agspec_adapters.vllm.setup import sparse

_MAX_REQUESTS = 64
# Attention kernels split a long context, and some go wrong only on one that they do not split.
_SHORT_CONTEXT = 16
_LONG_CONTEXT = 2000
_LONGEST_BLOCK = 8192
_STAGGER = 8  # Requests start at this many positions, so that a step's tokens vary and load many experts.
_SPARE = _STAGGER + 4


class CannotCheckError(Exception):
    """The self-check cannot run on this engine. All ranks raise this error together."""


@dataclass(frozen=True, eq=False)
class Text:
    tokens: tuple[int, ...]
    start: int
    end: int
    """The tokens before `start` are the prompt, and those from `start` up to `end` are decoded."""


@dataclass(frozen=True, eq=False)
class DummyRequest:
    key: str
    text: Text
    start: int
    blocks: tuple[list[int], ...]
    samples: bool = False


@dataclass(frozen=True)
class DummyRequests:
    short: list[DummyRequest]
    long: list[DummyRequest]
    """Holds one request with a long context, or none if the cache or `max_model_len` is too small."""
    sampled: list[DummyRequest]
    """Holds one request with a temperature and a seed, which is verified in another way, or none if it does not fit."""
    most_at_once: int
    longest_draft: int
    used_blocks: int
    misses_sparse_attention: bool
    """Whether the model has sparse attention that sets in only beyond the longest of these contexts."""

    @property
    def all(self) -> list[DummyRequest]:
        return [*self.short, *self.sampled, *self.long]


def lay_out(runner: Any) -> DummyRequests:
    """Returns as many dummy requests as the cache has room for. All ranks that step together get equal ones."""
    groups = runner.kv_cache_config.kv_cache_groups
    count_blocks = _warmup_block_counter(runner)
    capacity = _min_across_ranks(runner.kv_cache_config.num_blocks) - 1
    block_ids = itertools.count(1)  # Block 0 is the null block.
    drafter_slots = runner.speculative_config.max_num_new_slots_for_drafting
    max_len = runner.max_model_len - runner.vllm_config.num_lookahead_tokens - 2
    width = runner.num_speculative_steps
    longest = min(width, max_len - _SHORT_CONTEXT - _SPARE, runner.max_num_tokens - drafter_slots - 1)
    if longest < 1:
        raise CannotCheckError("max_model_len or max_num_batched_tokens leaves no room for a draft")
    span = longest + _SPARE
    source = _source(runner)

    def text(start: int, offset: int) -> Text:
        tokens = itertools.islice(itertools.cycle(source), offset, offset + start + span + 1)
        return Text(tuple(tokens), start, start + span)

    def block_counts(start: int) -> list[int]:
        return [count_blocks(min(start + span + width, runner.max_model_len), group) for group in groups]

    def request(name: object, text: Text, offset: int = 0, *, samples: bool = False) -> DummyRequest:
        blocks = tuple(list(itertools.islice(block_ids, each)) for each in block_counts(text.start))
        return DummyRequest(f"_agspec_check_{name}", text, text.start + offset, blocks, samples)

    short_blocks = sum(block_counts(_SHORT_CONTEXT))
    dense_len = sparse.full_context_len(runner.model_config)
    wanted_context = max(_LONG_CONTEXT, 2 * dense_len)
    starts = _long_starts([group.block_size for group in groups], wanted_context, max_len - span)
    long = []
    longest_context = _SHORT_CONTEXT
    for start in starts:
        long_blocks = sum(block_counts(start))
        if short_blocks + long_blocks <= capacity:
            long.append(request("long", text(start, 0)))
            longest_context = start
            capacity -= long_blocks
            break

    most_at_once = min(_MAX_REQUESTS, runner.max_num_reqs, runner.max_num_tokens // (1 + drafter_slots))
    fitting = capacity // max(short_blocks, 1)
    if fitting < 1:
        raise CannotCheckError("the cache is too small for it")
    texts = [text(_SHORT_CONTEXT, offset) for offset in (len(source) // 3, len(source) // 2)]
    sampled = [request("sampled", texts[0], samples=True)] if fitting > 2 else []
    numbers = range(min(most_at_once, fitting - len(sampled)))
    short = [request(number, texts[number % 2], number // 2 % _STAGGER) for number in numbers]
    misses_sparse_attention = longest_context + span <= dense_len < runner.max_model_len
    return DummyRequests(short, long, sampled, most_at_once, longest, next(block_ids), misses_sparse_attention)


def _long_starts(block_sizes: list[int], wanted: int, most: int) -> list[int]:
    """Returns context lengths, the best first. Each ends just before a block does, so a recurrent state must cross."""
    # Without prefix caching, a state's one block is as long as the longest sequence.
    size = max((each for each in block_sizes if each <= min(most, _LONGEST_BLOCK)), default=_SHORT_CONTEXT)
    ends = range(size, min(most, max(wanted, size)) + 1, size)
    return [end - 4 for end in reversed(ends) if end > 2 * _SHORT_CONTEXT]


def _source(runner: Any) -> list[int]:
    """Returns this file as tokens. On random tokens a model is so unstable that rounding moves its predictions far."""
    code = Path(__file__).read_text(encoding="utf-8")
    tokenizer = cached_tokenizer_from_config(runner.model_config)
    tokens = tokenizer.encode(code, add_special_tokens=False) if tokenizer else code.encode()
    return [token % runner.vocab_size for token in tokens]
