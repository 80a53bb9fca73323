"""Copies drafts to the model runner, which takes only their lengths from a step, and their tokens from its buffer."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from agspec_adapters.vllm.patches.model_drafter import NO_TOKEN


class Staging:
    """Buffers for one step. Make them before waiting for drafts, so that the device does not idle meanwhile."""

    def __init__(self, request_states: Any, planned: Collection[str]) -> None:
        buffer = request_states.draft_tokens
        self._buffer = buffer
        self._slots = request_states.req_id_to_index
        # A copy from pinned memory does not wait for the device.
        self._slots_on_host = torch.empty(len(planned), dtype=torch.int64, pin_memory=buffer.is_cuda)
        shape = (len(planned), buffer.shape[1])
        self._tokens_on_host = torch.full(shape, NO_TOKEN, dtype=buffer.dtype, pin_memory=buffer.is_cuda)
        self._slot_array = self._slots_on_host.numpy()
        self._token_array = self._tokens_on_host.numpy()

    def copy_to_device(self, drafts: Mapping[str, list[int]]) -> None:
        """Copies all drafts but a model drafter's, whose tokens are on the device already."""
        rows = 0
        for key, draft in drafts.items():
            if draft and draft[0] != NO_TOKEN and key in self._slots:
                self._slot_array[rows] = self._slots[key]
                self._token_array[rows, : len(draft)] = draft
                rows += 1
        if rows == 0:
            return
        # Spare rows repeat the first, which is quicker than slicing both tensors.
        self._slot_array[rows:] = self._slot_array[0]
        self._token_array[rows:] = self._token_array[0]
        slots = self._slots_on_host.to(self._buffer.device, non_blocking=True)
        tokens = self._tokens_on_host.to(self._buffer.device, non_blocking=True)
        with torch.inference_mode():
            self._buffer.index_copy_(0, slots, tokens)
