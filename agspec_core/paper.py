"""Settings of the published policy, `paper`. Its rules are in `native/paper_policy.cpp`."""

from dataclasses import asdict, dataclass

from agspec_core import _native


@dataclass(frozen=True)
class PaperSettings:
    """In the paper, `cap` is K_max, `scale` is alpha, `rate` is eta and `break_even` is lambda."""

    cap: int = 24
    """The longest draft."""
    first_scale: float = 1.0
    """Draft length per matched token, until a role has learned its own."""
    rate: float = 0.02
    """How far one verdict moves a scale."""
    break_even: float = 0.3
    """The chance of acceptance that pays for verifying one more token."""

    def __post_init__(self) -> None:
        if self.cap < 1:
            raise ValueError(f"the cap must be at least 1, not {self.cap}")
        if not 0 < self.break_even < 1:
            raise ValueError(f"the break-even must lie between 0 and 1, not {self.break_even}")

    def policy(self) -> _native.PaperPolicy:
        return _native.PaperPolicy(**asdict(self))
