"""The CPU's attention back ends, made to work inside a graph, and to assert what a GPU's kernels take on trust.

AGSPEC_TEST_ATTENTION says which they stand for: ALWAYS, the default, for FlashAttention 3 and FlashAttention MLA, or
UNIFORM_BATCH for FlashAttention 2 and FlashMLA. AGSPEC_TEST_MLA=SINGLE_ONLY stands for CUTLASS MLA.
"""

import copy
import os
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder, QueryLenSupport
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.mla import cpu_mla

from rig.graphs import Graph
from rig.patching import wraps

SUPPORT = AttentionCGSupport[os.environ.get("AGSPEC_TEST_ATTENTION", "ALWAYS")]
_TAKES_ANY = SUPPORT == AttentionCGSupport.ALWAYS
_Builder = cpu_attn.CPUAttentionMetadataBuilder
_Builder._cudagraph_support = SUPPORT
_build = _Builder.build
# By the address of a buffer of query offsets: the longest query that a kernel's plan was last made for.
_planned_for = {}


def _query_lens(metadata, is_uniform):
    """Of the requests that are not padding."""
    lens = metadata.query_start_loc.diff()
    lens = lens[: int(lens.count_nonzero())]
    if Graph.replaying:
        assert lens.max() <= metadata.max_query_len, "a query is longer than the graph was captured for"
        assert lens.sum() <= metadata.num_actual_tokens, "the step has more tokens than its graph"
        assert not is_uniform or (lens == metadata.max_query_len).all(), "the queries are not uniform"
        # FlashAttention 3 picks its kernel by this length, and the plan must be that kernel's.
        planned = _planned_for[metadata.query_start_loc.data_ptr()]
        assert planned == metadata.max_query_len, f"a plan for {planned} tokens, a kernel for {metadata.max_query_len}"
    return lens


@wraps(_Builder, "build")
def _(build, self, common_prefix_len, common_attn_metadata, *args, **options):
    metadata = build(self, common_prefix_len, common_attn_metadata, *args, **options)
    metadata.builder, metadata.common = self, common_attn_metadata
    _planned_for[metadata.query_start_loc.data_ptr()] = metadata.max_query_len
    return metadata


@wraps(cpu_attn.CPUAttentionBackendImpl, "forward")
def _(forward, self, layer, query, key, value, cache, metadata, output, *args, **kwargs):
    if metadata is None:  # Memory profiling. A GPU's back ends leave no NaN for the sampler.
        return output.fill_(0)
    # This kernel's plan is in no static buffer, so it is made again from those.
    requests, common = len(_query_lens(metadata, not _TAKES_ANY)), copy.copy(metadata.common)
    common.num_reqs, common.block_table_tensor = requests, metadata.block_table
    common.query_start_loc, common.seq_lens = metadata.query_start_loc[: requests + 1], metadata.seq_lens[:requests]
    return forward(self, layer, query, key, value, cache, _build(metadata.builder, 0, common), output, *args, **kwargs)


class MLABuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport[os.environ.get("AGSPEC_TEST_MLA", "VARLEN" if _TAKES_ANY else "UNIFORM")]

    def build(self, common_prefix_len, common_attn_metadata, *args, **kwargs):
        metadata = super().build(common_prefix_len, common_attn_metadata, *args, **kwargs)
        if (step := common_attn_metadata).is_prefilling is not None:
            rest = slice(metadata.num_decodes, len(step.is_prefilling))
            has_context = (step.seq_lens > step.query_start_loc.diff())[rest]  # vLLM's dummy requests have none.
            assert not (has_context & ~step.is_prefilling[rest]).any(), "a decoding request would run as a prompt"
        _planned_for[metadata.query_start_loc.data_ptr()] = metadata.max_query_len
        return metadata


cpu_mla.CPUMLABackend.get_builder_cls = staticmethod(lambda: MLABuilder)


@wraps(cpu_mla.CPUMLAImpl, "forward_mqa")
def _(decode, self, query, cache, metadata, layer):
    """That kernel takes one token a request, so each of a draft's is made a request of its own."""
    query = torch.cat(query, dim=-1) if isinstance(query, tuple) else query
    lens = _query_lens(metadata, is_uniform=True)[: metadata.num_decodes].long()
    rows, tokens = torch.repeat_interleave(lens), int(lens.sum())
    seq_lens = metadata.decode.seq_lens[rows] - (lens.cumsum(0)[rows] - 1 - torch.arange(tokens))
    flat = SimpleNamespace(decode=SimpleNamespace(block_table=metadata.decode.block_table[rows], seq_lens=seq_lens))
    output, _ = decode(self, query[:tokens], cache, flat, layer)
    return torch.nn.functional.pad(output, (0, 0, 0, 0, 0, len(query) - tokens)), None
