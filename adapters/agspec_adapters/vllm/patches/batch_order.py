"""Keeps every decoding request ahead of the prompts in a batch.

Attention back ends run the first prompt in a batch, and all rows after it, with kernels for prompts. Those kernels
do not roll a recurrent state back. They also read a context's length on the host, where the length of a decoding
request includes the reserved tokens that its last draft left unused. vLLM expects every decoding request to have a
full draft, so it would sort a prompt chunk of that length before the requests that have no draft.

Replaces:
    vllm.v1.worker.gpu.model_runner:sort_batch_req_ids
Test: tests/e2e/test_random.py::test_the_short_run_finds_a_planted_fault
Needless with: a batch order that goes by whether a request is decoding, and not by its length.
"""

import functools
from collections.abc import Mapping, Sequence

from vllm.v1.worker.gpu import model_runner


@functools.cache
def put_decodes_first() -> None:
    sort = model_runner.sort_batch_req_ids

    @functools.wraps(sort)
    def decodes_first(counts: Mapping[str, int], drafts: Mapping[str, Sequence[int]], decode_query_len: int) -> object:
        return sort(counts, drafts, 1)  # A decode length of 1 makes no prompt chunk pass for a full draft.

    model_runner.sort_batch_req_ids = decodes_first
