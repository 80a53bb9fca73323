"""Races drafting methods on the same logged sessions, at each load."""

import itertools
import signal
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from agspec_cli.bench.agents import Job
from agspec_cli.bench.methods import POLICIES, SUFFIX_SETTINGS, Model
from agspec_cli.bench.runs import Result, RunError, run, takes_turns
from agspec_cli.processes import stop_signals
from agspec_core.corpora.global_corpus import write_corpus
from agspec_core.offline.replay.lab import Lab
from agspec_core.offline.replay.player import Player
from agspec_core.offline.trajectory import Episode
from agspec_core.policies.cost import LOADED
from agspec_core.text.tokenizer import Tokenizer
from agspec_proto.errors import UserError

Pairs = list[tuple[Result, Result]]
"""For each repeat: AgSpec's run, and the other method's beside it."""

# The default budget, which keeps a whole race of the stand-in under half an hour on two cores.
_SESSION_TOKENS, _RUN_TOKENS, _GPU_RUN_TOKENS = 5500, 20_000, 64_000


class RaceError(UserError):
    pass


@dataclass
class Heat:
    """The runs at one load."""

    sessions: int
    lab: Lab
    pairs: dict[str, Pairs] = field(default_factory=dict)
    best_suffix: str = "suffix"
    left_out: dict[str, str] = field(default_factory=dict)
    """The methods that do not run here, and why."""


@dataclass(frozen=True)
class Race:
    model: Model
    tokenizer: Tokenizer
    history: Sequence[Episode]
    repeats: Sequence[Sequence[str]]
    """For each, the methods that run beside `agspec`."""
    progress: Callable[[str], None]
    """Is told of each run as it ends."""
    share: bool = False
    wait_indexed: bool = False
    temperature: float = 0

    def tokens_for(self, sessions: int) -> int:
        return min(_SESSION_TOKENS, (_GPU_RUN_TOKENS if self.model.gpu else _RUN_TOKENS) // sessions)

    def prepare(self, episodes: Sequence[Episode], sessions: int, tokens: int | None) -> Heat:
        tokens = tokens or self.tokens_for(sessions)
        if len(chosen := choose(episodes, sessions, tokens)) < sessions:
            raise RaceError(
                f"{sessions} at once needs as many sessions whose first reply is within {tokens} tokens, and the logs "
                f"have {len(chosen)}; lower --sessions, raise --tokens, or give more logs"
            )
        return Heat(sessions, Lab(Player(self.tokenizer), chosen, self.history))

    def run_all(self, heats: Sequence[Heat]) -> tuple[list[Heat], RaceError | None]:
        """The heats that have results, and what ended the race early, if anything did."""
        unfinished = None
        handlers = {number: signal.signal(number, signal.default_int_handler) for number in stop_signals()}
        try:
            for heat in heats:
                self.run(heat)
        except RaceError as error:
            unfinished = error
        except KeyboardInterrupt:
            unfinished = RaceError("the race was stopped")
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return [heat for heat in heats if heat.pairs], unfinished

    def run(self, heat: Heat) -> None:
        if any("suffix-best" in methods for methods in self.repeats):
            # The fastest setting on these very sessions, which favours the peer.
            tried = {name: results[0] for name in SUFFIX_SETTINGS if (results := self._try(heat, name, [name]))}
            heat.best_suffix = max(tried, key=lambda name: tried[name].tokens_per_second, default="suffix")
        for repeat, methods in enumerate(self.repeats):
            order = -1 if repeat % 2 else 1  # So that a drift in the machine's speed favours no one.
            methods = [each for each in methods if each not in heat.left_out]
            if takes_turns(self.model):
                pairs = {each: self._try(heat, each, ["agspec", each][::order])[::order] for each in methods}
            else:
                alone = {each: self._try(heat, each, [each]) for each in ["agspec", *methods][::order]}
                pairs = {each: alone["agspec"] + alone[each] for each in methods}
            for method, pair in pairs.items():
                if len(pair) == 2:
                    heat.pairs.setdefault(method, []).append((pair[0], pair[1]))

    def _try(self, heat: Heat, method: str, names: list[str]) -> list[Result]:
        """Empty if `method` does not run here. The race cannot do without `agspec` and `plain`."""
        with tempfile.TemporaryDirectory(prefix="agspec-") as folder:
            try:
                results = run([self._job(heat, name, Path(folder)) for name in names])
            except RunError as error:
                if method in ("agspec", "plain"):
                    raise RaceError(str(error)) from error
                heat.left_out[method] = str(error).partition("\n")[0]
                self.progress(f"{heat.sessions} at once: {method} does not run here ({heat.left_out[method]})")
                return []
        speeds = (f"{name} {each.tokens_per_second:.1f}" for name, each in zip(names, results, strict=True))
        self.progress(f"{heat.sessions} at once: {', '.join(speeds)} tokens/s")
        return results

    def _job(self, heat: Heat, method: str, folder: Path) -> Job:
        return Job(
            self.model,
            heat.best_suffix if method == "suffix-best" else method,
            heat.sessions,
            heat.lab.episodes,
            self.history,
            self.sidecar_flags(heat.lab, POLICIES[method], folder) if method in POLICIES else (),
            self.wait_indexed,
            self.temperature,
        )

    def sidecar_flags(self, lab: Lab, policy: str, folder: Path) -> list[str]:
        """Gives the sidecar what `agspec replay --history` makes of the history."""
        flags = ["--policy", policy, *["--share"] * (self.share and policy == "adaptive")]
        if lab.history:
            outputs = (call.output for episode in lab.history for call in episode.calls)
            write_corpus(folder / "corpus", outputs, self.tokenizer, self.model.name)
            flags += ["--corpus", str(folder / "corpus")]
        if lab.history and policy == "paper":
            lab.profile(LOADED).write(folder / "profile")
            flags += ["--profile", str(folder / "profile")]
        return flags


def calls_within(episode: Episode, tokens: int) -> int:
    """How many of its first calls write at most that many tokens together."""
    return sum(end <= tokens for end in itertools.accumulate(len(call.output) for call in episode.calls))


def choose(episodes: Sequence[Episode], slots: int, slot_tokens: int) -> list[Episode]:
    """The first sessions, in whole calls, up to `slots * slot_tokens` output tokens.

    No session gets more than one slot's share, or a long one would end the run decoding alone.
    """
    chosen = []
    left = slots * slot_tokens
    for episode in episodes:
        if count := calls_within(episode, min(left, slot_tokens)):
            # The model has none of the logged names, so it gets a profile's caps over all models.
            chosen.append(Episode(replace(episode.trajectory, model=""), episode.calls[:count]))
            left -= chosen[-1].token_count
        if left < slot_tokens / 2:
            break
    return chosen
