"""Suffix decoding by the real arctic-inference package, called as vLLM's `suffix` method calls it.

As in vLLM, it keeps every response across sessions. It also gets the history's responses.
"""

import importlib.util
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from agspec_core.cost import Cost
from agspec_core.replay.player import Progress, call_scores
from agspec_core.replay.score import NO_DRAFT, Score, Step, verify
from agspec_core.trajectory import Recording, TokenizedCall

INSTALL_HINT = "suffix-decoding needs the arctic-inference package; docs/replay.md says how to install it"


class Setting(NamedTuple):
    depth: int
    max_draft_len: int
    factor: float
    min_probability: float

    def within(self, cost: Cost) -> "Setting":
        return self._replace(max_draft_len=min(self.max_draft_len, cost.max_draft_len))


DEFAULT = Setting(24, 24, 1, 0.1)
CANDIDATES = (
    DEFAULT,
    *(Setting(64, 64, factor, 0.1) for factor in (1, 2, 4)),
    Setting(64, 24, 0.5, 0.3),
    Setting(64, 24, 1, 0.4),
)


def is_installed() -> bool:
    return importlib.util.find_spec("arctic_inference") is not None


def replay(
    recordings: Sequence[Recording], history: Sequence[Recording], settings: Sequence[Setting], progress: Progress
) -> dict[Setting, Score]:
    """Settings of one depth share their trees, which do not depend on what was drafted."""
    from arctic_inference.suffix_decoding import SuffixDecodingCache

    scores = {setting: Score([]) for setting in settings}
    depths = sorted({setting.depth for setting in settings})
    for depth in depths:
        cache = SuffixDecodingCache(max_tree_depth=depth)
        remember(cache, history)
        group = [setting for setting in scores if setting.depth == depth]
        ids = itertools.count()
        for recording in recordings:
            by_call = [_decode(cache, next(ids), call, group) for call in recording.calls]
            for setting, steps in zip(group, zip(*by_call, strict=True), strict=True):
                scores[setting].calls.extend(call_scores(recording, steps))
            progress(recording.token_count // len(depths))
    return scores


def remember(cache: Any, history: Sequence[Recording]) -> None:
    """Put the history's responses in a SuffixDecodingCache."""
    for number, call in enumerate(call for recording in history for call in recording.calls):
        cache.start_request(("history", number), [])
        cache.add_active_response(("history", number), call.output.tolist())
        cache.stop_request(("history", number))


def _decode(cache: Any, request: int, call: TokenizedCall, settings: list[Setting]) -> list[list[Step]]:
    tokens = numpy.frombuffer(call.prompt + call.output, numpy.int32)
    output = call.output.tolist()
    cache.start_request(request, tokens[: call.prompt_len])
    steps = [[NO_DRAFT] for _ in settings]
    positions = [1] * len(settings)
    known = 0
    while (position := min(positions)) < len(output):
        cache.add_active_response(request, output[known:position])
        known = position
        end = call.prompt_len + position
        for number, (depth, max_draft_len, factor, min_probability) in enumerate(settings):
            if positions[number] == position:
                context = tokens[max(0, end - depth) : end]
                draft = cache.speculate(request, context, max_draft_len, factor, min_token_prob=min_probability)
                steps[number].append(verify(draft.token_ids, output, position))
                positions[number] += steps[number][-1].accepted + 1
    cache.add_active_response(request, output[known:])
    cache.stop_request(request)
    return steps
