"""Reports a race of drafting methods, and recommends one. A heat is the runs at one number of sessions at once."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from html import escape
from typing import Any, NamedTuple

from agspec_cli.bench.methods import POLICIES
from agspec_cli.bench.race import Heat, Race
from agspec_cli.bench.runs import Result
from agspec_cli.html import pages
from agspec_cli.terminal import Terminal, terminal_table
from agspec_core.policies.cost import LOADED

_WORTH_HAVING = 1.05  # A speed-up whose interval starts at 1 or less, and ends below this, is a tie.
# These are the 97.5% quantiles of Student's t, by degrees of freedom from 1.
_T_975 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)


class Recommendation(NamedTuple):
    sentence: str
    command: str


@dataclass(frozen=True)
class Ratio:
    """A ratio of speeds is a geometric mean over the repeats, with a 95% interval if there were several."""

    mean: float
    interval: tuple[float, float] | None

    def __str__(self) -> str:
        return f"{self.mean:.2f}x" + (" ({:.2f} to {:.2f})".format(*self.interval) if self.interval else "")


def ratio(heats: Sequence[Heat], method: str, other: str) -> Ratio:
    """Returns how much faster `method` is than `other` over the heats. Each is measured against its paired AgSpec run.

    Rounding can make a model write more under one method. Where prompts take the time, that raises its tokens a second
    for nothing, and where decoding does, it lengthens its run. So the interval covers both measures.
    """
    by_tokens = _ratio(heats, method, other, lambda run: run.tokens_per_second)
    by_calls = _ratio(heats, method, other, lambda run: 1 / run.seconds)
    ends = [*(by_tokens.interval or ()), *(by_calls.interval or ())]
    return Ratio(by_tokens.mean, (min(ends), max(ends)) if ends else None)


def _ratio(heats: Sequence[Heat], method: str, other: str, speed: Callable[[Result], float]) -> Ratio:
    pairs = (zip(_log_speeds(each, method, speed), _log_speeds(each, other, speed), strict=False) for each in heats)
    by_heat = [[a - b for a, b in each] for each in pairs]
    logs = [statistics.fmean(repeat) for repeat in zip(*by_heat, strict=False)]
    mean = statistics.fmean(logs)
    if len(logs) < 2:
        return Ratio(math.exp(mean), None)
    reach = _T_975[min(len(logs) - 1, len(_T_975)) - 1] * statistics.stdev(logs) / math.sqrt(len(logs))
    return Ratio(math.exp(mean), (math.exp(mean - reach), math.exp(mean + reach)))


def recommendation(race: Race, heats: Sequence[Heat]) -> Recommendation:
    """Returns the method to serve with. In a tie the set-up with fewer parts wins. A wide interval is no tie."""
    ours = _best(heats, with_agspec=True)
    theirs = _best(heats, with_agspec=False)
    if not theirs:
        return Recommendation("Nothing ran without AgSpec, so there is no recommendation.", "")
    gain = ratio(heats, ours, theirs)
    low, high = gain.interval or (0, math.inf)
    if low > 1:
        chosen = ours
        sentence = f"Use {ours}: it is {gain} as fast as {theirs}, the best without AgSpec."
    elif high < _WORTH_HAVING:
        chosen = theirs
        sentence = f"Use {theirs}: {ours} is {gain} as fast, which is no gain worth having."
    else:
        chosen = theirs
        sentence = (
            f"This race cannot tell whether {ours} is faster than {theirs}: it measured {gain}. "
            f"Raise --repeats or --tokens. Meanwhile, this serves {theirs}:"
        )
    flags = ["--share"] if race.share else []
    if race.history:
        flags += ["--agspec-corpus", "CORPUS_OF_YOUR_HISTORY"]
    method = heats[-1].best_suffix if chosen == "suffix-best" else chosen
    return Recommendation(sentence, race.model.command(method, flags))


def show(race: Race, heats: Sequence[Heat]) -> None:
    console = Terminal()
    console.print(terminal_table(_table(heats)))
    console.print(terminal_table(_latencies(heats)))
    for line in [*_notes(race, heats), "", *recommendation(race, heats)]:
        console.print(line, soft_wrap=True)


def page(race: Race, heats: Sequence[Heat]) -> str:
    sentence, command = recommendation(race, heats)
    notes = (f'<p class="note">{escape(note)}</p>' for note in _notes(race, heats))
    tables = "<h2>Speed</h2>", pages.table(_table(heats)), "<h2>Latency</h2>", pages.table(_latencies(heats))
    return pages.page("AgSpec bench", sentence, [f"<pre>{escape(command)}</pre>", *tables, *notes])


def as_json(race: Race, heats: Sequence[Heat]) -> dict[str, Any]:
    """Returns the report for `--json`, in which `vs_METHOD` is how much faster `agspec` is, by sessions at once."""
    sentence, command = recommendation(race, heats)
    found: dict[str, Any] = {"model": race.model.name, "device": race.model.gpu or "cpu", "forced": race.model.forced}
    found |= {"recommendation": sentence, "command": command, "intervals": {}}
    saved_seconds = {heat.sessions: _saved_seconds(race, heat) for heat in heats}
    for heat in heats:
        for method in heat.pairs:
            each = ratio([heat], "agspec", method)
            found.setdefault(f"vs_{method}", {})[heat.sessions] = round(each.mean, 3)
            interval = each.interval and [round(end, 3) for end in each.interval]
            found["intervals"].setdefault(f"vs_{method}", {})[heat.sessions] = interval
    return found | {
        "best_suffix": {each.sessions: each.best_suffix for each in heats if "suffix-best" in each.pairs},
        "left_out": {each.sessions: each.left_out for each in heats},
        "saved_seconds": {sessions: saved for sessions, saved in saved_seconds.items() if saved},
        # The policy `paper` should take as many steps in the engine as in an offline replay of the same logs.
        "steps_vs_replay": {
            each.sessions: round(each.pairs["paper"][0][1].steps / each.lab.run("paper", LOADED).totals().steps, 4)
            for each in heats
            if "paper" in each.pairs and race.model.forced
        },
        "runs": {
            each.sessions: {name: [list(map(asdict, pair)) for pair in pairs] for name, pairs in each.pairs.items()}
            for each in heats
        },
    }


def _log_speeds(heat: Heat, method: str, speed: Callable[[Result], float]) -> list[float]:
    """Returns, for each repeat, the logarithm of the method's speed over AgSpec's."""
    if method == "agspec":
        return [0.0] * max(map(len, heat.pairs.values()))
    return [math.log(speed(theirs) / speed(ours)) for ours, theirs in heat.pairs[method]]


def _best(heats: Sequence[Heat], *, with_agspec: bool) -> str:
    """Returns the fastest method that ran at every load, or an empty string if none did."""
    ran = ["agspec", *(name for name in heats[0].pairs if all(name in each.pairs for each in heats))]
    names = [name for name in ran if (name in POLICIES) == with_agspec]
    return max(names, key=lambda name: ratio(heats, name, "agspec").mean, default="")


def _runs(heat: Heat) -> dict[str, list[Result]]:
    others = {method: [theirs for _, theirs in pairs] for method, pairs in heat.pairs.items()}
    return others | {"agspec": [ours for pairs in heat.pairs.values() for ours, _ in pairs]}


def _table(heats: Sequence[Heat]) -> list[list[str]]:
    rows = [["sessions", "method", "tokens/s", "tokens/step", "against", "speed (95% interval)"]]
    for heat in heats:
        base = _best([heat], with_agspec=False) or "agspec"
        for method, runs in _runs(heat).items():
            speed = statistics.fmean(each.tokens_per_second for each in runs)
            per_step = statistics.fmean(each.tokens / each.steps for each in runs)
            compared = ["", ""] if method == base else [base, str(ratio([heat], method, base))]
            rows.append([str(heat.sessions), method, f"{speed:.1f}", f"{per_step:.2f}", *compared])
    return rows


def _latencies(heats: Sequence[Heat]) -> list[list[str]]:
    """Returns the table of latencies. Each figure is the mean over the repeats."""

    def mean(percentiles: list[tuple[float, float]]) -> str:
        return " / ".join(f"{statistics.fmean(column):.2f}" for column in zip(*percentiles, strict=True))

    rows = [["sessions", "method", "first token, s (p50 / p95)", "whole turn, s (p50 / p95)"]]
    for heat in heats:
        for method, runs in _runs(heat).items():
            first_tokens = mean([each.first_token_seconds for each in runs])
            rows.append([str(heat.sessions), method, first_tokens, mean([each.turn_seconds for each in runs])])
    return rows


def _saved_seconds(race: Race, heat: Heat) -> dict[str, float]:
    """Returns the time saved, by `agspec status` and as timed, if all runs were forced to write the logged replies."""
    pairs = heat.pairs.get("plain")
    if not (race.model.forced and pairs):
        return {}
    return {
        "estimated": round(statistics.fmean(ours.estimated_saved_seconds for ours, _ in pairs), 2),
        "timed": round(statistics.fmean(plain.seconds - ours.seconds for ours, plain in pairs), 2),
    }


def _notes(race: Race, heats: Sequence[Heat]) -> list[str]:
    how = "was forced to write the logged replies" if race.model.forced else "wrote freely from the logged prompts"
    notes = [f"{race.model.name} on {race.model.gpu or 'the CPU'} {how}. Times include reading the prompts."]
    every_run = ((method, each) for heat in heats for method, runs in _runs(heat).items() for each in runs)
    notes += sorted(
        {f"{method} had width {run.width}: {run.width_reason}." for method, run in every_run if run.width_reason}
    )
    for heat in heats:
        at = f"{heat.sessions} at once"
        notes += [f"{at}, left out: {method} ({why})" for method, why in heat.left_out.items()]
        if reasons := {reason for runs in _runs(heat).values() for each in runs for reason in each.failures}:
            notes.append(f"{at}, AgSpec counted failures: {', '.join(sorted(reasons))}")
        counts = sorted(each.tokens for runs in _runs(heat).values() for each in runs)
        if counts[0] != counts[-1]:
            notes.append(
                f"{at}, the runs wrote from {counts[0]:,} to {counts[-1]:,} tokens, which widens the intervals."
            )
        for ours, plain in heat.pairs.get("plain", ()) if race.model.forced else ():
            speedup, low, high = ours.live_speedup
            live = f"{low:.2f}x to {high:.2f}x" if speedup else "not measured yet"
            notes.append(f"{at}, a run was {plain.seconds / ours.seconds:.2f}x as fast as plain; `status` said {live}.")
    return notes
