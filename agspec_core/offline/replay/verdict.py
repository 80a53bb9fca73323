"""Estimates, for each batch size, what AgSpec would gain over the best of vLLM's methods that need no draft model."""

from dataclasses import dataclass

from agspec_core.offline.replay import peer
from agspec_core.offline.replay.lab import Lab
from agspec_core.policies.cost import LIGHT, LOADED, Cost

# The costs by batch size are those of a dense 24B model on an H200 in docs/benchmarks.md, rounded up.
# Batch size 32 was not measured. A `Cost` is the fraction of a step that a drafted token takes, and the longest draft.
COSTS = {1: LIGHT, 16: Cost(0.03, 24), 32: LOADED, 64: Cost(0.2, 24)}
PASSES = 2 * len(COSTS) + 1
"""`loads` replays the logged sessions at most this many times."""
MIN_TOKENS = 500
"""With fewer tokens, one copied line more or less moves the gain by several percent."""
_FREE = {"suffix-decoding-tuned": "suffix decoding", "pld": "prompt lookup"}


@dataclass(frozen=True)
class Load:
    batch: int
    cost: float
    speedup: float
    """`speedup` and `free_speedup` are both over plain decoding."""
    free_speedup: float
    free_option: str

    @property
    def gain(self) -> float:
        return self.speedup / self.free_speedup


def too_short(tokens: int) -> str:
    """Returns why there is no verdict, or an empty string if there can be one."""
    if tokens >= MIN_TOKENS:
        return ""
    return (
        f"No verdict: these logs are too short to tell. The model wrote {tokens} tokens in them, and a forecast "
        f"needs at least {MIN_TOKENS}. Pass more sessions."
    )


def loads(lab: Lab, policy: str, width: int) -> list[Load]:
    """Returns a result for each batch size, with drafts of at most `width` tokens. The peer is arctic-inference."""
    if peer.is_installed():
        lab.replay_peer(
            [setting.capped_for(cost.within(width)) for cost in (LIGHT, LOADED) for setting in peer.CANDIDATES]
        )
    names = {name: label for name, label in _FREE.items() if name == "pld" or peer.is_installed()}
    found = []
    for batch, widest in COSTS.items():
        cost = widest.within(width)
        free = {"plain decoding": 1.0} | {
            label: lab.run(name, cost).totals().speedup(cost) for name, label in names.items()
        }
        best = max(free, key=free.__getitem__)
        found.append(Load(batch, cost.per_token, lab.run(policy, cost).totals().speedup(cost), free[best], best))
    return found


def table(found: list[Load]) -> list[list[str]]:
    """Returns the table's rows, with the headings first."""
    return [
        ["batch size", "a drafted token, in steps", "AgSpec", "best free option", "gain"],
        *(
            [
                str(each.batch),
                f"{each.cost:g}",
                f"{each.speedup:.2f}x",
                f"{each.free_speedup:.2f}x, {each.free_option}",
                f"{each.gain:.2f}x",
            ]
            for each in found
        ),
    ]
