"""Choose the settings of the published method's policy on the workloads' history files, never their eval files.

That policy drafts a multiple of its match's length. The multiple is the scale, which starts at `first_scale` and is
learned at `rate`. A profile caps each agent's drafts where a token's chance of acceptance falls under `break_even`. A
match in other sessions' logs must be `margin` tokens longer than one in the session's own text.

Each history session is replayed against a corpus of the others. The search changes one setting at
a time, until no change helps the geometric mean.
"""

import argparse
import functools
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import workloads
from agspec_core.offline.replay import profiler
from agspec_core.offline.replay.player import Player, Sources
from agspec_core.offline.replay.score import Score
from agspec_core.policies.cost import LIGHT, LOADED, Cost
from agspec_core.policies.paper import PaperSettings, fixed_length, settings_for
from agspec_core.policies.profile import Profile

GRID: dict[str, tuple[Any, ...]] = {
    "break_even": (0.01, 0.015, 0.02, 0.03, 0.05, 0.07, 0.1, 0.13, 0.16, 0.2, 0.25, 0.3, 0.35),
    # A lower rate can score well only because a replay ends before the scale has settled.
    "rate": (0.005, 0.01, 0.02, 0.04, 0.08),
    "first_scale": (0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0),
    "margin": (0, 1, 2, 3, 4),
}
MIN_GAIN = 1.001  # A change is kept only if it multiplies the mean speed-up by at least this.


class History:
    def __init__(self, folder: Path) -> None:
        self._player = Player(workloads.tokenizer())
        self._folds = list(profiler.folds(workloads.history(folder)))
        self._retrieved = functools.cache(self._retrieve)

    def speedup(self, settings: PaperSettings, cost: Cost, profiled: bool) -> float:
        curves = profiler.curves(self._retrieved(cost).calls, cost.max_draft_len, settings.break_even)
        profile = Profile(cost, settings.break_even, curves) if profiled else None
        return self._play(settings, profile).totals().speedup(cost)

    def _retrieve(self, cost: Cost) -> Score:
        """Replays with drafts of the greatest length, whose acceptance by position gives a profile its caps."""
        return self._play(fixed_length(PaperSettings(), cost.max_draft_len), None)

    def _play(self, settings: PaperSettings, profile: Profile | None) -> Score:
        calls = []
        scales: dict[str, float] = {}
        for episode, corpus in self._folds:
            policy = settings.policy(corpus)
            for role, scale in scales.items():
                policy.set_scale(role, scale)
            if profile:
                profile.apply(policy, episode.trajectory.model)
            calls += self._player.play(episode, policy, Sources())  # By default, every kind of text is indexed.
            scales = {name: role.scale for name, role in policy.roles().items()}
        return Score(calls)


def search(histories: Sequence[History], cost: Cost, profiled: bool) -> tuple[PaperSettings, float]:
    @functools.cache
    def mean(settings: PaperSettings) -> float:
        return statistics.geometric_mean(history.speedup(settings, cost, profiled) for history in histories)

    best = settings_for(cost, profiled=profiled)
    before = None
    while best != before:
        before = best
        for name, values in GRID.items():
            for direction in (-1, 1):
                index = values.index(getattr(best, name)) + direction
                while 0 <= index < len(values):
                    candidate = replace(best, **{name: values[index]})
                    if mean(candidate) < MIN_GAIN * mean(best):
                        break
                    best = candidate
                    index += direction
    return best, mean(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=workloads.folders)
    histories = [History(folder) for folder in parser.parse_args().workloads]
    for cost in (LOADED, LIGHT):
        for profiled in (True, False):
            settings, speedup = search(histories, cost, profiled)
            chosen = ", ".join(f"{name}={getattr(settings, name)}" for name in GRID)
            print(f"{cost.name}, {'with' if profiled else 'no'} profile: {chosen}: {speedup:.3f} modelled", flush=True)


if __name__ == "__main__":
    main()
