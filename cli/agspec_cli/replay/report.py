"""Presents a replay's results, for the terminal and as JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.table import Table

from agspec_cli.replay.answer import Answer
from agspec_cli.replay.reading import Reading
from agspec_cli.terminal import Terminal, terminal_table
from agspec_core.corpora.live import Corpus
from agspec_core.offline.replay import verdict
from agspec_core.offline.replay.labels import LABELS
from agspec_core.offline.replay.score import Score, Totals
from agspec_core.policies.cost import Cost


@dataclass
class Report:
    reading: Reading
    """The reading holds the tokenized logs, and notes on how they were read."""
    cost: Cost
    scores: Mapping[str, Score]
    """Each drafting policy's name maps to its score at `cost`. The first policy is shown in detail."""
    answer: Answer | None = None
    """The answer gives the expected gain and the command to run. Logs that are too short get none."""
    loads: list[verdict.Load] = field(default_factory=list)
    """Each load holds the speed-ups at one batch size."""

    def verdict(self) -> str:
        return self.answer.verdict() if self.answer else self.reading.too_short

    def notes(self) -> list[str]:
        return [*(self.answer.notes() if self.answer else ()), *self.reading.notes()]

    def as_json(self) -> dict[str, Any]:
        name, score = next(iter(self.scores.items()))
        figures = {
            "policy": name,
            "cost": self.cost.per_token,
            "sessions": len(self.reading.episodes),
            "width": self.reading.width.tokens,
            "calls": len(score.calls),
            **self._figures(score.totals()),
            "roles": {role: self._figures(totals) for role, totals in score.by_call(lambda call: call.role).items()},
            "corpora": {corpus: self._figures(totals) for corpus, totals in _by_corpus(score).items()},
            "policies": {each: self._figures(other.totals()) for each, other in self.scores.items()},
        }
        if self.loads:
            figures["loads"] = [vars(load) | {"gain": load.gain} for load in self.loads]
        if self.answer:
            figures["answer"] = asdict(self.answer) | {"rival_name": self.answer.rival_name}
        return figures | self.reading.as_json()

    def show(self, *, details: bool) -> None:
        console = Terminal()
        console.print(self.verdict(), soft_wrap=True)
        if self.answer:
            console.print("\n".join(self.answer.advice()), soft_wrap=True)
            table = terminal_table(self.answer.table())
            table.box = None
            console.print(table)
        console.print("\n".join(self.notes()), soft_wrap=True)
        if not details:
            console.print("--details adds the gain by batch size, role and source, and other drafting methods.")
            return
        if self.loads:
            console.print(terminal_table(verdict.table(self.loads)))
        name, score = next(iter(self.scores.items()))
        console.print(self._table(f"{name}, by role", score.by_call(lambda call: call.role)))
        if not name.startswith("suffix-decoding"):  # The suffix drafter does not say which tree a draft came from.
            console.print(self._table(f"{name}, by corpus", _by_corpus(score)))
        console.print(self._table("policy", {each: other.totals() for each, other in self.scores.items()}))
        for each in self.scores:
            console.print(f"{each}: {LABELS[each]}", style="dim")
        console.print(f"Those speed-ups are tokens / (steps + {self.cost.per_token:g} * drafted tokens).")

    def _figures(self, totals: Totals) -> dict[str, Any]:
        return {"tokens": totals.tokens, **vars(totals), "speedup": totals.speedup(self.cost)}

    def _table(self, heading: str, rows: Mapping[str, Totals]) -> Table:
        table = Table(heading)
        for column in ("tokens", "steps", "tokens/step", "accepted", "speed-up"):
            table.add_column(column, justify="right", no_wrap=True)
        for label, totals in rows.items():
            accepted = f"{totals.accepted / totals.drafted:.0%}" if totals.drafted else ""
            counts = f"{totals.tokens:,}", f"{totals.steps:,}", f"{totals.accept_len:.2f}"
            table.add_row(label, *counts, accepted, f"{totals.speedup(self.cost):.2f}x")
        return table


def _by_corpus(score: Score) -> dict[str, Totals]:
    return {Corpus(corpus).name.lower(): totals for corpus, totals in score.by_corpus().items()}
