"""The published AgSpec method's ablations, by replay. Figures are modelled, as geometric means over the workloads.

They vary which text is indexed (the global corpus is other sessions' replies), whether files are also indexed in the
forms of diffs and JSON, and the draft's length: the match's length times a learned scale, up to a measured cap.
LIGHT and LOADED are the costs of verifying at batch 1 and about 32.
"""

import argparse
import json
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.table import Table

import diff_workload
import workloads
from agspec_core.offline.replay.lab import OWN_CALL, Lab
from agspec_core.offline.replay.player import Player, Sources
from agspec_core.offline.replay.score import Score
from agspec_core.offline.trajectory import tokenize
from agspec_core.policies.cost import LIGHT, LOADED, Cost
from agspec_core.policies.paper import fixed_length

NO_WORKSPACE = Sources(files=False, tool_outputs=False)  # The workspace is the files that the agent has opened.


def corpus_variants(lab: Lab) -> dict[str, Score]:
    """Returns a score for each choice of corpora. All variants draft the longest length, so only the corpora differ."""

    def run(sources: Sources, *, corpus: bool, session: bool = True) -> Score:
        return lab.paper(
            LIGHT,
            lambda settings: replace(fixed_length(settings, LIGHT.max_draft_len), use_session=session),
            sources,
            corpus=corpus,
            caps=False,
        )

    return {
        "global": run(replace(NO_WORKSPACE, prompts=False), corpus=True, session=False),
        "global + workspace": run(Sources(prompts=False), corpus=True, session=False),
        "per call": run(OWN_CALL, corpus=False),
        "session": run(NO_WORKSPACE, corpus=False),
        "session + workspace": run(Sources(), corpus=False),
        "all three": run(Sources(), corpus=True),
        "all three, raw form only": run(Sources(forms=False), corpus=True),
    }


def length_variants(lab: Lab, cost: Cost) -> dict[str, Score]:
    """Returns a score for each way to choose a draft's length. The fixed lengths ignore the cost's longest draft."""
    return {
        "fixed 8": lab.paper(cost, lambda settings: fixed_length(settings, 8), caps=False),
        "fixed 32": lab.paper(cost, lambda settings: fixed_length(settings, 32), caps=False),
        "cap alone": lab.paper(cost, lambda settings: fixed_length(settings, cost.max_draft_len)),
        "scale alone": lab.paper(cost, caps=False),
        "cap and scale": lab.paper(cost),
    }


def forms_gain(with_forms: Score, without: Score) -> dict[str, float]:
    """Returns, by turn, the accept length with files also indexed as diffs and JSON, over that without."""
    ours, raw = (score.by_call(lambda call: min(call.turn, 6)) for score in (with_forms, without))
    gains = {}
    for turn in sorted(ours):
        label = "turn 6+" if turn == 6 else f"turn {turn}"
        gains[label] = ours[turn].accept_len / raw[turn].accept_len
    return gains


Figures = dict[str, dict[str, float]]
"""Figures are keyed by table, and then by row."""


def measure(folder: Path) -> Figures:
    lab = workloads.lab(folder)
    corpora = corpus_variants(lab)
    figures: Figures = defaultdict(dict)
    figures["accept length by corpus"] = {name: score.totals().accept_len for name, score in corpora.items()}
    figures["accept length, forms over raw"] = forms_gain(corpora["all three"], corpora["all three, raw form only"])
    for cost in (LIGHT, LOADED):
        totals = {name: score.totals() for name, score in length_variants(lab, cost).items()}
        for name, each in totals.items():
            figures[f"speed-up, {cost.name}"][name] = each.speedup(cost)
            figures[f"rejected tokens a step, {cost.name}"][name] = (each.drafted - each.accepted) / each.steps
            figures[f"accepted tokens a step, {cost.name}"][name] = each.accepted / each.steps
    return figures


def constructed_diffs() -> dict[str, float]:
    """No logged workload writes unified diffs, so this replays the diff between two releases of a package."""
    tokenizer = workloads.tokenizer()
    lab = Lab(Player(tokenizer), [tokenize(each, tokenizer) for each in diff_workload.trajectories()])
    longest = (
        lab.paper(LIGHT, lambda settings: fixed_length(settings, LIGHT.max_draft_len), Sources(forms=forms))
        for forms in (True, False)
    )
    return forms_gain(*longest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=workloads.folders)
    results = workloads.for_each(measure, parser.parse_args().workloads)

    console = Console(width=160)
    means: Figures = {}
    for title, rows in next(iter(results.values())).items():
        table = Table(title, *results, "mean")
        for row in rows:
            values = [figures[title].get(row) for figures in results.values()]
            mean = statistics.geometric_mean(filter(None, values))
            means.setdefault(title, {})[row] = mean
            table.add_row(row, *(f"{value:.2f}" if value else "" for value in [*values, mean]))
        console.print(table)

    title = f"constructed diffs ({diff_workload.PACKAGE} {diff_workload.OLD} to {diff_workload.NEW})"
    means[title] = constructed_diffs()
    table = Table(title, "accept length with forms over without")
    for row, value in means[title].items():
        table.add_row(row, f"{value:.2f}")
    console.print(table)
    print(json.dumps(means))


if __name__ == "__main__":
    main()
