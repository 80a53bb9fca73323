"""Brings a step's drafts within the limits of what the engine can run. Imports no vLLM."""

import copy
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from agspec_adapters.vllm.protocols import SchedulerOutput

Drafts = dict[str, list[int]]
"""The keys are request ids."""

MAX_STEP_TOKENS = 2048
"""Drafts fill a step to at most this size. A GPU is then compute-bound, and larger CUDA graphs only take memory."""
_PADDING = 0  # Any token will do, as it is verified like any other.


@dataclass(frozen=True)
class DraftLimits:
    width: int  # No draft may have more tokens than this.
    max_tokens: int = sys.maxsize
    """The largest graph holds this many tokens. A larger step would run without a graph, which no draft repays."""
    uniform_lens: tuple[int, ...] = ()
    """If a step's drafts must all have one length, these are the choices, in order from 0."""
    pads_beside_prompts: bool = False
    """If true, drafts must have one length even in steps that replay no full graph."""

    def budget(self, requests: int, depth: int = 0, prompt_tokens: int = 0) -> int:
        """Returns how many tokens a step may draft in all. A model drafter keeps its `depth` tokens a request.

        Prompts count against the graph's size, unless they are too long for any graph by themselves.
        """
        room = self.max_tokens - requests
        if prompt_tokens <= room:
            room -= prompt_tokens
        return min(max(room, requests * depth), requests * self.width)

    def fit(
        self, drafts: Drafts, room: Mapping[str, int], budget: int, *, is_uniform: bool, proposals: Drafts
    ) -> Drafts:
        """Returns the sidecar's drafts, padded to one length if `is_uniform`, or else cut to `budget` tokens in all.

        `room` holds each request's longest allowed draft, and `proposals` holds the model drafter's tokens.
        """
        if is_uniform:
            wanted_len, _ = self.uniform_range(drafts, room, budget)
            return padded(drafts, proposals, room, wanted_len)
        return self.cut(drafts, budget)

    def cut(self, drafts: Drafts, budget: int) -> Drafts:
        """Returns the drafts cut to the width, and then longest first to the budget, or `drafts` itself if they fit."""
        lens = list(map(len, drafts.values()))
        if sum(lens) <= budget and all(lens) and max(lens, default=0) <= self.width:
            return drafts
        kept = {key: draft[: self.width] for key, draft in drafts.items()}
        if sum(map(len, kept.values())) > budget:
            for served, draft in enumerate(sorted(kept.values(), key=len)):
                del draft[budget // (len(kept) - served) :]
                budget -= len(draft)
        return {key: draft for key, draft in kept.items() if draft}

    def levelled(self, drafts: Drafts, step: SchedulerOutput) -> Drafts:
        """Returns the drafts cut to the shortest, if the back end would run a request of another length as a prompt."""
        if not (self.pads_beside_prompts and drafts):
            return drafts
        planned = step.scheduled_spec_decode_tokens
        decoding = [key for key, count in step.num_scheduled_tokens.items() if count == 1 or key in planned]
        length = min(len(drafts.get(key, ())) for key in decoding)
        return {key: draft[:length] for key, draft in drafts.items() if length}

    def uniform_range(self, drafts: Drafts, room: Mapping[str, int], budget: int) -> tuple[int, int]:
        """Returns two uniform lengths that fit: the shortest that holds the drafts, if any does, and the longest."""
        most = min([*room.values(), budget // max(len(room), 1)])
        fitting = [length for length in self.uniform_lens if length <= most]
        longest = max(map(len, drafts.values()), default=0)
        wanted_len = next((length for length in fitting if length >= longest), fitting[-1])
        return wanted_len, fitting[-1]


def padded(drafts: Drafts, proposals: Drafts, room: Mapping[str, int], length: int) -> Drafts:
    """Returns a draft of `length` tokens for each request. The rest of a request's proposal is the best padding."""

    def fitted(key: str) -> list[int]:
        draft = drafts.get(key, [])
        return [*draft, *proposals.get(key, ())[len(draft) :], *[_PADDING] * length][:length]

    return {key: fitted(key) for key in room} if length else {}


def own_copy(step: SchedulerOutput) -> SchedulerOutput:
    """Returns a SchedulerOutput that `put_drafts` may change. The scheduler may still hold `step`."""
    step = copy.copy(step)
    step.num_scheduled_tokens = dict(step.num_scheduled_tokens)
    return step


def put_drafts(step: SchedulerOutput, drafts: Drafts) -> None:
    """Replaces the step's planned drafts with shorter or equal `drafts`, and corrects the step's token counts."""
    counts = step.num_scheduled_tokens
    for key, planned in step.scheduled_spec_decode_tokens.items():
        counts[key] -= len(planned) - len(drafts.get(key, ()))
    step.scheduled_spec_decode_tokens = drafts
    step.total_num_scheduled_tokens = sum(counts.values())
