"""Settings of the policy `paper`, which is the published AgSpec method.

A draft is as long as its match times a scale, up to a cap. Each role, meaning one of a run's agents, learns its own
scale. A profile, which `agspec profile` measures on logs, gives each role its own cap too.
"""

from dataclasses import asdict, dataclass, replace

from agspec_core import _native
from agspec_core.policies.cost import LIGHT, LOADED, Cost


@dataclass(frozen=True)
class PaperSettings:
    """In the paper, `cap` is K_max, the scale is alpha, `rate` is eta, `break_even` is lambda, `margin` is delta."""

    cap: int = 24
    """No draft is longer than the cap."""
    first_scale: float = 1.0
    """A draft has this many tokens for each matched token, until its role has learned a scale of its own."""
    rate: float = 0.02
    """The rate sets how far one verified draft moves its role's scale."""
    break_even: float = 0.3
    """At this chance of acceptance, verifying one more token pays for itself."""
    margin: int = 1
    """A match in the global corpus must beat one in the session's own text by this many tokens."""

    # Only a replay's baselines and ablations change the fields below.
    min_match: int = 1
    max_match: int = _native.MAX_MATCH
    use_session: bool = True
    vote: bool = True
    """If set, a draft follows what most of the match's occurrences go on with, and otherwise the first of them."""

    def __post_init__(self) -> None:
        if self.cap < 1:
            raise ValueError(f"the cap must be at least 1, not {self.cap}")
        if not 0 < self.break_even < 1:
            raise ValueError(f"the break-even must lie between 0 and 1, not {self.break_even}")

    def policy(self, corpus: _native.GlobalCorpus | None = None) -> _native.PaperPolicy:
        return _native.PaperPolicy(corpus, **asdict(self))


def settings_for(cost: Cost, *, profiled: bool) -> PaperSettings:
    """Returns the defaults that `make tune` chose for an engine with small (light) or large (loaded) batches."""
    return replace(_TUNED[LIGHT if cost.is_light else LOADED, profiled], cap=cost.max_draft_len)


# The break-even also sets a profile's caps, so its best value depends on whether there is one.
_TUNED = {
    (LIGHT, False): PaperSettings(break_even=0.05),
    (LIGHT, True): PaperSettings(break_even=0.03),
    (LOADED, False): PaperSettings(),
    (LOADED, True): PaperSettings(break_even=0.13),
}


def fixed_length(settings: PaperSettings, draft_len: int) -> PaperSettings:
    """Returns settings that choose text as `settings` do, but always draft `draft_len` tokens."""
    return replace(settings, cap=draft_len, first_scale=draft_len, rate=0)
