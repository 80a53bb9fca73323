"""Measures how far drafts agree with what a model went on to write, to cap their length for each model and agent role.

An episode is a logged session as tokens. A curve gives, for each length, the fraction of drafts that agreed that far.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from agspec_core import _native
from agspec_core.corpora.global_corpus import corpus_in_memory
from agspec_core.offline.replay.player import Player, Sources
from agspec_core.offline.replay.score import CallScore
from agspec_core.offline.trajectory import Episode
from agspec_core.policies.cost import Cost
from agspec_core.policies.paper import PaperSettings, fixed_length
from agspec_core.policies.profile import ALL, Curve, Profile

_MAX_FOLDS = 16
_MIN_STEPS = 200  # With fewer steps, a model's or a role's own cap would be noise.


def corpus_of(episodes: Iterable[Episode]) -> _native.GlobalCorpus:
    return corpus_in_memory(call.output for episode in episodes for call in episode.calls)


def folds(episodes: Sequence[Episode]) -> Iterator[tuple[Episode, _native.GlobalCorpus]]:
    """Yields each episode with a corpus that leaves it out. Past _MAX_FOLDS episodes, several are left out together."""
    count = min(len(episodes), _MAX_FOLDS)
    for fold in range(count):
        corpus = corpus_of(each for number, each in enumerate(episodes) if number % count != fold)
        for episode in episodes[fold::count]:
            yield episode, corpus


def measure(player: Player, episodes: Sequence[Episode], cost: Cost, settings: PaperSettings) -> Profile:
    retrieval = fixed_length(settings, cost.max_draft_len)
    calls = (
        call for each, corpus in folds(episodes) for call in player.play(each, retrieval.policy(corpus), Sources())
    )
    return Profile(cost, settings.break_even, curves(calls, cost.max_draft_len, settings.break_even))


def curves(calls: Iterable[CallScore], max_len: int, break_even: float) -> dict[str, dict[str, Curve]]:
    """Returns the curves by model and then role. A cap is the last length that a fraction `break_even` reached."""
    lengths: dict[str, dict[str, Counter[int]]] = defaultdict(lambda: defaultdict(Counter))
    for call in calls:
        agreed = Counter(step.accepted for step in call.steps if step.drafted)
        for model in {ALL, call.model or ALL}:
            for role in {ALL, call.role}:
                lengths[model][role] += agreed
    lengths[ALL].setdefault(ALL, Counter())
    return {
        model: {
            role: Curve.of(counts, max_len, break_even)
            for role, counts in sorted(roles.items())
            if role == ALL or (len(roles) > 2 and counts.total() >= _MIN_STEPS)
        }
        for model, roles in sorted(lengths.items())
        if model == ALL or roles[ALL].total() >= _MIN_STEPS
    }
