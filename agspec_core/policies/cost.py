"""Describes what verifying a drafted token costs an engine, under light or heavy load."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    per_token: float
    """Verifying one drafted token takes this fraction of a decoding step."""
    max_draft_len: int

    @property
    def is_light(self) -> bool:
        return self.per_token < _LIGHT_BELOW

    @property
    def name(self) -> str:
        return next((name for name, cost in _NAMED.items() if cost.per_token == self.per_token), f"{self.per_token:g}")

    def within(self, width: int) -> "Cost":
        """Returns this cost for an engine that has room for drafts of up to `width` tokens."""
        return Cost(self.per_token, min(self.max_draft_len, width))


# These costs are roughly a dense 24B model's at batch sizes 1 and 32. docs/benchmarks.md has a measured curve.
LIGHT = Cost(0.01, 64)
LOADED = Cost(0.1, 24)
_NAMED = {"light": LIGHT, "loaded": LOADED}
_LIGHT_BELOW = 0.03


def parse_cost(text: str) -> Cost:
    if text in _NAMED:
        return _NAMED[text]
    try:
        per_token = float(text)
    except ValueError:
        per_token = -1.0
    if not 0 <= per_token <= 1:
        raise ValueError(f"a cost is light, loaded, or a number from 0 to 1, not {text!r}")
    return Cost(per_token, (LIGHT if per_token < _LIGHT_BELOW else LOADED).max_draft_len)
