"""Races drafting methods on the same logged sessions, at each load."""

import bisect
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
"""Each repeat gives one pair: AgSpec's run, and then the other method's."""

# These default budgets of output tokens keep a race of the small `stand-in` model under half an hour on two cores.
_SESSION_TOKENS = 5500
_RUN_TOKENS = 20_000
_GPU_RUN_TOKENS = 64_000


class RaceError(UserError):
    pass


@dataclass
class Heat:
    """A heat holds all the runs at one load, which is a number of sessions at once."""

    sessions: int
    lab: Lab  # The lab holds the tokenized sessions (episodes) to play.
    pairs: dict[str, Pairs] = field(default_factory=dict)
    best_suffix: str = "suffix"
    left_out: dict[str, str] = field(default_factory=dict)
    """Each method that does not run here is mapped to the reason."""


@dataclass(frozen=True)
class Race:
    model: Model
    tokenizer: Tokenizer
    history: Sequence[Episode]  # These other sessions are not played, but methods may draft from their replies.
    repeats: Sequence[Sequence[str]]
    """Each repeat lists the methods that run beside `agspec`."""
    progress: Callable[[str], None]
    """The race calls this with a line of text as each run ends."""
    share: bool = False  # If true, sessions may draft from each other's finished replies.
    wait_indexed: bool = False  # If true, each call waits until the sidecar has indexed its session's text.
    temperature: float = 0

    def tokens_for(self, sessions: int) -> int:
        return min(_SESSION_TOKENS, (_GPU_RUN_TOKENS if self.model.gpu else _RUN_TOKENS) // sessions)

    def prepare(self, episodes: Sequence[Episode], sessions: int, tokens: int | None) -> Heat:
        tokens = tokens or self.tokens_for(sessions)
        chosen = choose(episodes, sessions, tokens)
        if len(chosen) < sessions:
            raise RaceError(
                f"{sessions} at once needs as many sessions whose first reply is within {tokens} tokens, and the logs "
                f"have {len(chosen)}; lower --sessions, raise --tokens, or give more logs"
            )
        return Heat(sessions, Lab(Player(self.tokenizer), chosen, self.history))

    def run_all(self, heats: Sequence[Heat]) -> tuple[list[Heat], RaceError | None]:
        """Returns the heats that have results, and the error that ended the race early, if one did."""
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
            # The fastest setting is chosen on the very sessions of the race, which favours the suffix drafter.
            tried: dict[str, Result] = {}
            for setting in SUFFIX_SETTINGS:
                if results := self._try(heat, setting, [setting]):
                    tried[setting] = results[0]
            heat.best_suffix = max(tried, key=lambda name: tried[name].tokens_per_second, default="suffix")
        for repeat, methods in enumerate(self.repeats):
            order = -1 if repeat % 2 else 1  # The order alternates, so a drift in the machine's speed favours no one.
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
        """Returns a result for each of `names`, or an empty list if `method` does not run here.

        Raises RaceError if that method is `agspec` or `plain`, which the race cannot do without.
        """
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
        """Returns flags for the corpus and profile (caps on draft lengths) that `agspec replay --history` would use."""
        flags = ["--policy", policy]
        if self.share and policy == "adaptive":
            flags.append("--share")
        if lab.history:
            outputs = (call.output for episode in lab.history for call in episode.calls)
            write_corpus(folder / "corpus", outputs, self.tokenizer, self.model.name)
            flags += ["--corpus", str(folder / "corpus")]
        if lab.history and policy == "paper":
            lab.profile(LOADED).write(folder / "profile")
            flags += ["--profile", str(folder / "profile")]
        return flags


def calls_within(episode: Episode, tokens: int) -> int:
    """Returns how many of the episode's first calls write at most `tokens` tokens together."""
    return bisect.bisect_right(list(itertools.accumulate(len(call.output) for call in episode.calls)), tokens)


def choose(episodes: Sequence[Episode], slots: int, slot_tokens: int) -> list[Episode]:
    """Returns the first sessions, cut to whole calls, with up to `slots * slot_tokens` output tokens in all.

    No session gets more than one slot's share, or a long one would end the run decoding alone.
    """
    chosen = []
    left = slots * slot_tokens
    for episode in episodes:
        if count := calls_within(episode, min(left, slot_tokens)):
            # The logged model is not the raced one, so its name is cleared and a profile's caps for all models apply.
            chosen.append(Episode(replace(episode.trajectory, model=""), episode.calls[:count]))
            left -= chosen[-1].token_count
        if left < slot_tokens / 2:
            break
    return chosen
