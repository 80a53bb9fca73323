"""Replays suffix decoding with the real arctic-inference package, which vLLM's `suffix` method runs.

As in vLLM, the package keeps every response across sessions. It also gets those of `history`, which is other logs.
"""

import importlib.util
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from agspec_core.offline.replay.player import Progress, call_scores
from agspec_core.offline.replay.score import NO_DRAFT, Score, Verification, verify
from agspec_core.offline.trajectory import Episode, TokenizedCall
from agspec_core.policies.cost import Cost

INSTALL_HINT = "the suffix drafter needs the arctic-inference package; docs/measure.md says how to install it"

_READER = "reader"  # This request has no tokens, and so drafts only from the global tree.


class Setting(NamedTuple):
    depth: int
    max_draft_len: int
    factor: float  # A draft has at most this many tokens for each matched one, as with vLLM's `max_spec_factor`.
    min_probability: float

    def capped_for(self, cost: Cost) -> "Setting":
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
    episodes: Sequence[Episode], history: Sequence[Episode], settings: Sequence[Setting], progress: Progress
) -> dict[Setting, Score]:
    """Returns each setting's score. Settings of one depth share their trees, which do not depend on the drafts."""
    scores = {setting: Score([]) for setting in settings}
    depths = sorted({setting.depth for setting in settings})
    for depth in depths:
        trees = _Trees(depth, history)
        group = [setting for setting in scores if setting.depth == depth]
        for episode in episodes:
            by_call = [trees.decode(call, group) for call in episode.calls]
            for setting, steps in zip(group, zip(*by_call, strict=True), strict=True):
                scores[setting].calls.extend(call_scores(episode, steps))
            progress(episode.token_count // len(depths))
    return scores


def _remember(cache: Any, history: Sequence[Episode]) -> None:
    """Puts the history's responses in a SuffixDecodingCache."""
    for number, call in enumerate(call for episode in history for call in episode.calls):
        cache.start_request(("history", number), [])
        cache.add_active_response(("history", number), call.output.tolist())
        cache.stop_request(("history", number))


class _Thread(NamedTuple):
    tokens: object
    """This array, which the calls of one conversation share, is kept only to compare its identity."""
    known: int
    """The role's tree holds this many of the tokens."""


class _Trees:
    """The package drafts from a request's own tree or the global one, whichever scores higher.

    vLLM builds a request's own tree anew for every call, which would take most of a replay's time. Here each tree
    has a cache of its own, so a request's tree can grow with its conversation. The drafts are the same as vLLM's.
    """

    def __init__(self, depth: int, history: Sequence[Episode]) -> None:
        from arctic_inference.suffix_decoding import SuffixDecodingCache

        self._own = SuffixDecodingCache(max_tree_depth=depth, max_cached_requests=0)
        self._shared = SuffixDecodingCache(max_tree_depth=depth)
        self._shared.start_request(_READER, [])
        _remember(self._shared, history)
        self._threads: dict[str, _Thread] = {}  # The key is a role, which names one agent of a run, such as `main`.
        self._ids = itertools.count()

    def decode(self, call: TokenizedCall, settings: list[Setting]) -> list[list[Verification]]:
        """Returns the call's steps under each setting."""
        role = call.call.role
        request = next(self._ids)
        output = call.output.tolist()
        self._start(role, call)
        self._shared.start_request(request, [])
        tokens = numpy.frombuffer(call.thread, numpy.int32)
        steps = [[NO_DRAFT] for _ in settings]
        positions = [1] * len(settings)
        known = 0
        while known < len(output):
            position = min(positions)
            self._own.add_active_response(role, output[known:position])
            self._shared.add_active_response(request, output[known:position])
            known = position
            end = call.prompt_len + position
            for number, (depth, max_draft_len, factor, min_probability) in enumerate(settings):
                if positions[number] == position < len(output):
                    query = tokens[max(0, end - depth) : end], max_draft_len, factor, 0.0, min_probability
                    own = self._own.speculate(role, *query)
                    shared = self._shared.speculate(_READER, *query)
                    draft = own if own.score >= shared.score else shared
                    steps[number].append(verify(draft.token_ids, output, position))
                    positions[number] += steps[number][-1].accepted + 1
        self._shared.stop_request(request)
        return steps

    def _start(self, role: str, call: TokenizedCall) -> None:
        thread, known = self._threads.get(role, _Thread(None, 0))
        if thread is not call.thread or known > call.prompt_len:
            if thread is not None:
                self._own.stop_request(role)
            self._own.start_request(role, [])
            known = 0
        self._own.add_active_response(role, call.thread[known : call.prompt_len].tolist())
        self._threads[role] = _Thread(call.thread, call.prompt_len + len(call.output))
