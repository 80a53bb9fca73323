"""Train the starting weights of `adaptive` on the workloads' history files, never their eval files.

It is seeded and runs on one thread, so one build gives the same weights every time.
"""

import argparse
import random
import statistics
from array import array
from collections.abc import Sequence
from pathlib import Path

import workloads
from agspec_core import _native
from agspec_core.offline.replay import profiler
from agspec_core.offline.replay.player import Player, Sources
from agspec_core.offline.replay.score import Score
from agspec_core.offline.trajectory import Episode
from agspec_core.policies import adaptive
from agspec_core.policies.cost import Cost
from agspec_core.text.token_traits import token_traits

EPOCHS = 15
COST = Cost(0.03, 64)  # A drafted token takes 3% of a step, between light and heavy load, as the weights serve both.
# A key gives the fractions of the other sessions in the global (fixed) and the shared (growing) corpus. Its value says
# how often a session is played that way.
SET_UPS = {(1.0, 0.0): 0.25, (0.0, 1.0): 0.3, (0.5, 0.5): 0.3, (0.0, 0.0): 0.15}
WITHOUT_TRAITS = 0.1  # This fraction of sessions knows nothing of its tokens' text, as without a tokenizer.
WITHOUT_COUNTS = 0.35  # This fraction of sessions drafts nothing from token frequencies, as under load.
SHARE_BYTES = 1 << 30


def set_up(policy: _native.AdaptivePolicy, others: Sequence[Episode], chance: random.Random) -> None:
    """Divides the workload's other sessions between the two corpora."""
    (in_global, in_shared), *_ = chance.choices(list(SET_UPS), list(SET_UPS.values()))
    others = chance.sample(others, len(others))
    split = round(in_global * len(others))
    policy.set_corpus(profiler.corpus_of(others[:split]) if split else None)
    policy.share(SHARE_BYTES if in_shared else 0)
    for episode in others[split:] if in_shared else ():
        for call in episode.calls:
            policy.add_shared(call.output)


def train(histories: Sequence[Sequence[Episode]]) -> list[float]:
    """Returns the weights averaged over the later epochs, since the final weights lean towards the last session."""
    sessions = [(each, [other for other in history if other is not each]) for history in histories for each in history]
    player = Player(workloads.tokenizer(), adaptive.INDEX)
    policy = adaptive.untrained_policy(COST)
    chance = random.Random(0)
    snapshots = []
    for epoch in range(1, EPOCHS + 1):
        chance.shuffle(sessions)
        calls = []
        for episode, others in sessions:
            set_up(policy, others, chance)
            if chance.random() < WITHOUT_TRAITS:
                policy.set_traits([], [], [])
            else:
                policy.set_traits(*token_traits(player.tokenizer))
            policy.max_price_for_counts = 0 if chance.random() < WITHOUT_COUNTS else 1
            calls += player.play(episode, policy, Sources())
            if epoch > EPOCHS // 2:
                snapshots.append(array("f", policy.weights()))
        print(f"epoch {epoch}: {Score(calls).totals().speedup(COST):.3f} modelled", flush=True)
    return list(map(statistics.fmean, zip(*snapshots, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=workloads.folders)
    parser.add_argument("--output", type=Path, default=adaptive.WEIGHTS_FILE)
    options = parser.parse_args()
    adaptive.write_weights(options.output, train(list(map(workloads.history, options.workloads))))
    print(f"Wrote {options.output.name}")


if __name__ == "__main__":
    main()
