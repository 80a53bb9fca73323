"""Runs each drafting policy over the same episodes, which are logged sessions as tokens.

`adaptive` is the default policy, with learned weights, and `paper` the published AgSpec method. The other methods are
imitated with `paper`'s settings. A `Cost` is the time to verify a token, and the longest draft, at some load.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from agspec_core import _native
from agspec_core.offline.replay import peer, profiler
from agspec_core.offline.replay.labels import LABELS
from agspec_core.offline.replay.player import Player, Sources
from agspec_core.offline.replay.score import Score
from agspec_core.offline.trajectory import Episode
from agspec_core.policies import adaptive
from agspec_core.policies.cost import Cost
from agspec_core.policies.paper import PaperSettings, fixed_length, settings_for
from agspec_core.policies.profile import Profile
from agspec_core.text.token_traits import token_traits

EVERYTHING = Sources()
OWN_CALL = Sources(scope="call", tool_outputs=False, files=False)


class _Baseline(NamedTuple):
    settings: PaperSettings
    sources: Sources
    uses_history: bool


class Lab:
    """A lab measures policies on `episodes`. Every session may also draft from the replies in `history`.

    Those replies are the global corpus. The history also gives `paper` its profile: the longest draft for each role.
    """

    def __init__(
        self,
        player: Player,
        episodes: Sequence[Episode],
        history: Sequence[Episode] = (),
        *,
        share_bytes: int = 0,
    ) -> None:
        self.share_bytes = share_bytes
        """`adaptive` drafts from this much of the earlier episodes' replies. With zero, sessions are isolated."""
        self.player = player
        self.episodes = episodes
        self.history = history
        self.run: Callable[[str, Cost], Score] = functools.cache(self._run)
        self._peer_scores: dict[peer.Setting, Score] = {}
        self.profile: Callable[[Cost], Profile] = functools.cache(self._measure_profile)

    def sharing(self, share_bytes: int) -> "Lab":
        """Returns a lab for these episodes whose shared corpus is bounded by `share_bytes`."""
        if share_bytes == self.share_bytes:
            return self
        return Lab(self.player, self.episodes, self.history, share_bytes=share_bytes)

    @functools.cached_property
    def corpus(self) -> _native.GlobalCorpus | None:
        return profiler.corpus_of(self.history) if self.history else None

    def _run(self, policy: str, cost: Cost) -> Score:
        if policy == "paper":
            return self.paper(cost)
        if policy == "adaptive":
            return replace(self.player, index_kind=adaptive.INDEX).play_all(
                self.episodes, self.adaptive(cost), EVERYTHING
            )
        if policy.startswith("suffix-decoding"):
            return self._suffix_decoding(cost, peer.CANDIDATES if policy.endswith("tuned") else [peer.DEFAULT])
        settings, sources, uses_history = _baseline(policy, cost)
        return self.player.play_all(self.episodes, settings.policy(self.corpus if uses_history else None), sources)

    def adaptive(self, cost: Cost) -> _native.AdaptivePolicy:
        policy = adaptive.policy(cost, self.corpus)
        # The traits tell the policy each token's length and class of characters.
        policy.set_traits(*token_traits(self.player.tokenizer))
        policy.share(self.share_bytes)
        return policy

    def paper(
        self,
        cost: Cost,
        change: Callable[[PaperSettings], PaperSettings] = lambda settings: settings,
        sources: Sources = EVERYTHING,
        *,
        corpus: bool = True,
        caps: bool = True,
    ) -> Score:
        """Returns the score of the policy `paper`. The arguments after `cost` are for ablations."""
        profiled = caps and bool(self.history)
        policy = change(settings_for(cost, profiled=profiled)).policy(self.corpus if corpus else None)
        calls = []
        for episode in self.episodes:
            if profiled:
                self.profile(cost).apply(policy, episode.trajectory.model)
            calls += self.player.play(episode, policy, sources)
        return Score(calls)

    def replay_peer(self, settings: Sequence[peer.Setting]) -> None:
        """Replays and caches suffix decoding. Several settings take little longer together than one alone."""
        if missing := [setting for setting in settings if setting not in self._peer_scores]:
            self._peer_scores |= peer.replay(self.episodes, self.history, missing, self.player.progress)

    def _suffix_decoding(self, cost: Cost, candidates: Sequence[peer.Setting]) -> Score:
        settings = [setting.capped_for(cost) for setting in candidates]
        self.replay_peer(settings)
        return best([self._peer_scores[setting] for setting in settings], cost)

    def _measure_profile(self, cost: Cost) -> Profile:
        """Returns the history's profile. Without a history, it only describes the episodes, and its caps go unused."""
        return profiler.measure(self.player, self.history or self.episodes, cost, settings_for(cost, profiled=True))


def best(scores: Sequence[Score], cost: Cost) -> Score:
    return max(scores, key=lambda score: score.totals().speedup(cost))


def _baseline(policy: str, cost: Cost) -> _Baseline:
    """Returns another method's corpus and length rules.

    Every baseline drafts one sequence, which is what vLLM verifies, although some of the papers draft trees. With
    `vote=False` it copies the first occurrence of a match, and not the continuation that most occurrences agree on.
    """
    longest = cost.max_draft_len
    if policy == "pld":
        lookup = PaperSettings(min_match=2, max_match=5, vote=False)
        draft_len = min(16 if cost.is_light else 5, longest)
        return _Baseline(fixed_length(lookup, draft_len), OWN_CALL, uses_history=False)
    if policy == "sam-decoding":
        # A draft is always 4 times its match, copies the first occurrence, and prefers history that matches 5 more.
        settings = PaperSettings(cap=min(60, longest), first_scale=4, rate=0, margin=5, vote=False)
        return _Baseline(settings, OWN_CALL, uses_history=True)
    datastore = fixed_length(PaperSettings(min_match=2, max_match=16, margin=1), min(10, longest))
    if policy == "rest":
        return _Baseline(replace(datastore, use_session=False), replace(OWN_CALL, prompts=False), uses_history=True)
    if policy == "fastcoder":
        return _Baseline(datastore, Sources(prompts=False, tool_outputs=False, forms=False), uses_history=True)
    raise ValueError(f"unknown policy {policy!r}; choose from {', '.join(LABELS)}")
