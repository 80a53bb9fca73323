"""Records each step of a replay, and computes the figures that follow from the steps."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from agspec_core.offline.trajectory import TokenizedCall
from agspec_core.policies.cost import Cost

Key = TypeVar("Key", bound=Hashable)


class Verification(NamedTuple):
    """A verification is one step's check of a draft. The step writes `accepted + 1` tokens."""

    drafted: int
    accepted: int
    corpus: int
    """This id says which body of text the draft was copied from, such as opened files. It is 0 if unknown."""


NO_DRAFT = Verification(0, 0, 0)


def verify(draft: Sequence[int], output: Sequence[int], position: int, corpus: int = 0) -> Verification:
    """Returns a verification that accepts the draft as far as it agrees with the log.

    The output's last token is never accepted, since every step writes one token of the model's own.
    """
    accepted = 0
    limit = min(len(draft), len(output) - position - 1)
    while accepted < limit and draft[accepted] == output[position + accepted]:
        accepted += 1
    return Verification(len(draft), accepted, corpus) if draft else NO_DRAFT


@dataclass(frozen=True)
class CallScore:
    session: str
    model: str
    turn: int
    """The turn counts the calls of one role, which is one of the run's agents, such as `main` or `editor`."""
    call: TokenizedCall
    steps: list[Verification]

    @property
    def role(self) -> str:
        return self.call.call.role


@dataclass(frozen=True)
class Totals:
    steps: int
    drafted: int
    accepted: int
    longest_draft: int

    @classmethod
    def of(cls, steps: Iterable[Verification]) -> "Totals":
        verifications = list(steps)
        drafted = [each.drafted for each in verifications]
        accepted = sum(each.accepted for each in verifications)
        return cls(len(verifications), sum(drafted), accepted, max(drafted, default=0))

    @property
    def tokens(self) -> int:
        return self.steps + self.accepted

    @property
    def accept_len(self) -> float:
        """Returns the mean number of tokens that a step writes."""
        return self.tokens / self.steps

    def speedup(self, cost: Cost) -> float:
        """Returns the modelled speed-up over plain decoding. `cost.per_token` is a fraction of a step's time."""
        return self.tokens / (self.steps + cost.per_token * self.drafted)


@dataclass(frozen=True)
class Score:
    calls: list[CallScore]

    def steps(self) -> Iterator[Verification]:
        return (step for call in self.calls for step in call.steps)

    def totals(self) -> Totals:
        return Totals.of(self.steps())

    def by_call(self, key: Callable[[CallScore], Key]) -> dict[Key, Totals]:
        groups: dict[Key, list[Verification]] = defaultdict(list)
        for call in self.calls:
            groups[key(call)] += call.steps
        return {name: Totals.of(steps) for name, steps in groups.items()}

    def by_corpus(self) -> dict[int, Totals]:
        groups = defaultdict(list)
        for step in self.steps():
            groups[step.corpus].append(step)
        return {corpus: Totals.of(groups[corpus]) for corpus in sorted(groups)}
