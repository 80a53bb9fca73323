"""Modelled speed-up of each policy on each workload, at the light and the loaded cost."""

import argparse
import json
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

import workloads
from agspec_core import _native
from agspec_core.offline.replay import peer
from agspec_core.offline.replay.lab import Lab, best
from agspec_core.offline.replay.player import Sources
from agspec_core.offline.replay.score import Score
from agspec_core.policies.cost import LIGHT, LOADED, Cost
from agspec_core.policies.paper import PaperSettings, fixed_length
from agspec_proto.settings import Settings

COSTS = (LIGHT, LOADED)  # These are a drafted token's cost at batch sizes of about 1 and 32.
Speedups = dict[str, list[float]]
"""Each column of the table has one speed-up for each of COSTS."""


def ceiling(lab: Lab) -> list[float]:
    """Returns the speed-ups of an oracle that takes the last token's best occurrence, and drafts only right tokens."""
    lookup = fixed_length(PaperSettings(), 1).policy(lab.corpus)
    steps = dict.fromkeys(COSTS, 0)
    drafted = dict.fromkeys(COSTS, 0)
    for episode in lab.episodes:
        for call, index in lab.player.indexed_calls(episode, Sources()):
            batch = _native.Batch(lookup)
            batch.start(0, index, "", call.prompt)
            output = call.output
            known = 0
            positions = dict.fromkeys(COSTS, 1)
            while known < len(output):
                position = min(positions.values())
                row: dict[str, Any] = {"request_ids": [0], "verified_lens": [0], "max_draft_lens": [0], "finished": [0]}
                batch.step(**row, offsets=[known], token_counts=[position - known], tokens=output[known:position])
                known = position
                # A match needs a token after it, so `length` tokens can be copied if the text one
                # shorter matches whole and goes on with the last, or the text itself matches whole.
                length = 0
                limit = min(LIGHT.max_draft_len, len(output) - position - 1)
                while length < limit:
                    text = output[position - 1 : position + length + 1]
                    if lookup.propose(index, text, "").match_len < len(text):
                        found = lookup.propose(index, text[:-1], "")
                        if found.match_len == len(text) - 1 and found.tokens == [text[-1]]:
                            length += 1
                        break
                    length += 1
                for cost in [cost for cost in COSTS if positions[cost] == position]:
                    steps[cost] += 1  # This counts the step that ended at `position`.
                    drafted[cost] += min(length, cost.max_draft_len)
                    positions[cost] = min(len(output), position + min(length, cost.max_draft_len) + 1)
    tokens = sum(episode.token_count for episode in lab.episodes)
    return [tokens / (steps[cost] + cost.per_token * drafted[cost]) for cost in COSTS]


def sharing(lab: Lab) -> Lab:
    """Returns a replay in which each session also drafts from the replies of the sessions before it."""
    return lab.sharing(Settings({"share": "1"}).share_bytes)


def measure(folder: Path) -> tuple[int, Speedups]:
    """Returns the workload's number of written tokens, and its speed-ups. The peer is vLLM's `suffix` method."""
    lab = workloads.lab(folder)
    on_tree = Lab(replace(lab.player, index_kind=_native.IndexKind.suffix), lab.episodes, lab.history)
    settings = [setting.capped_for(cost) for cost in COSTS for setting in peer.CANDIDATES]
    peers = peer.replay(lab.episodes, lab.history, settings, lambda tokens: None)
    fresh = Lab(lab.player, lab.episodes)
    fresh_peers = peer.replay(lab.episodes, (), settings, lambda tokens: None)

    def scores(cost: Cost) -> dict[str, Score]:
        return {
            "prompt lookup": lab.run("pld", cost),
            "peer, default": peers[peer.DEFAULT],
            "peer, tuned": best([peers[setting.capped_for(cost)] for setting in peer.CANDIDATES], cost),
            "paper, sam": lab.run("paper", cost),
            "paper, suffix": on_tree.run("paper", cost),
            "adaptive": lab.run("adaptive", cost),
            "no history: peer, tuned": best(
                [fresh_peers[setting.capped_for(cost)] for setting in peer.CANDIDATES], cost
            ),
            "no history: adaptive": fresh.run("adaptive", cost),
            "no history, shared": sharing(fresh).run("adaptive", cost),
            "shared": sharing(lab).run("adaptive", cost),
        }

    speedups: Speedups = {}
    for cost in COSTS:
        for column, score in scores(cost).items():
            speedups.setdefault(column, []).append(score.totals().speedup(cost))
    return sum(episode.token_count for episode in lab.episodes), speedups | {"ceiling": ceiling(lab)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=workloads.folders)
    start = time.monotonic()
    results = workloads.for_each(measure, parser.parse_args().workloads)

    rows = {name: speedups for name, (_, speedups) in results.items()}
    columns = list(next(iter(rows.values())))
    mean = {
        column: [statistics.geometric_mean(row[column][index] for row in rows.values()) for index in range(len(COSTS))]
        for column in columns
    }
    table = Table("workload", "tokens", *columns, title="Modelled speed-up, light / loaded")
    for name, row in (rows | {"geometric mean": mean}).items():
        tokens = f"{results[name][0]:,}" if name in results else ""
        table.add_row(name, tokens, *(" / ".join(f"{value:.2f}" for value in row[column]) for column in columns))
    Console(width=220).print(table)
    tokens_by_name = {name: tokens for name, (tokens, _) in results.items()}
    seconds = round(time.monotonic() - start)
    print(json.dumps({"geometric_mean": mean, "workloads": rows, "tokens": tokens_by_name, "seconds": seconds}))


if __name__ == "__main__":
    main()
