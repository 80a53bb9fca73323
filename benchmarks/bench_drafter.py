"""The modelled speed-up that AgSpec adds to a simulated model drafter, on each workload's first six sessions."""

import argparse
import functools
import json
import statistics
from pathlib import Path

from rich.console import Console
from rich.table import Table

import workloads
from agspec_core.offline import logs
from agspec_core.offline.replay.forecast import SAME_MISTAKE, Forecaster
from agspec_core.offline.replay.lab import Lab
from agspec_core.offline.replay.player import Player
from agspec_core.offline.trajectory import tokenize
from agspec_core.policies.cost import LIGHT, LOADED, Cost

# These acceptance rates by position are from SemiAnalysisAI/InferenceX: GLM-5.2, and Qwen3.5, whose last is estimated.
CURVES = {"3 deep": (0.84, 0.66, 0.49), "7 deep": (0.93, 0.80, 0.66, 0.58, 0.44, 0.39, 0.24)}
COSTS = {"light": Cost(LIGHT.per_token, 31), "loaded": LOADED}  # A cost is (steps per token, longest draft).
SESSIONS = 6
WIDTHS = (4, 7, 15, 29, 64)


def measure(folder: Path, *, tuning: bool, same_mistake: float) -> dict[str, float]:
    history = workloads.history(folder)
    if tuning:
        half = max(1, min(SESSIONS, len(history) // 2))
        episodes, history = history[:half], history[half:]
    else:
        sessions = list(logs.read(folder / "eval.jsonl.gz"))[:SESSIONS]
        episodes = [tokenize(each, workloads.tokenizer()) for each in sessions]
    lab = Lab(Player(workloads.tokenizer()), episodes, history)
    forecaster = Forecaster(lab, max(map(len, CURVES.values())), same_mistake)
    return {
        f"{name}, {load}": forecaster.forecast(curve, cost).gain(cost)
        for name, curve in CURVES.items()
        for load, cost in COSTS.items()
    }


def measure_widths(folder: Path) -> dict[str, float]:
    """Returns the speed-up at light load for each limit on draft length: alone, and over a drafter of 3 tokens."""
    lab = workloads.lab(folder)
    curve = CURVES["3 deep"]
    forecaster = Forecaster(Lab(lab.player, lab.episodes[:SESSIONS], lab.history), len(curve))
    costs = {width: LIGHT.within(width) for width in WIDTHS}
    alone = {f"alone, {width}": lab.run("adaptive", cost).totals().speedup(cost) for width, cost in costs.items()}
    return alone | {f"3 deep, {width}": forecaster.forecast(curve, cost).gain(cost) for width, cost in costs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=workloads.folders)
    parser.add_argument("--widths", action="store_true", help="compare draft widths at light load instead")
    parser.add_argument("--tuning", action="store_true", help="use only the history files")
    parser.add_argument(
        "--same-mistake", type=float, default=SAME_MISTAKE, help="how often a wrong drafter agrees with retrieval"
    )
    options = parser.parse_args()
    run = functools.partial(measure, tuning=options.tuning, same_mistake=options.same_mistake)
    gains = workloads.for_each(measure_widths if options.widths else run, options.workloads)
    columns = list(next(iter(gains.values())))
    gains["geometric mean"] = {key: statistics.geometric_mean(row[key] for row in gains.values()) for key in columns}
    table = Table("workload", *columns, caption="Modelled, over the drafter alone unless a column says `alone`.")
    for name, row in gains.items():
        table.add_row(name, *(f"{gain:.3f}" for gain in row.values()))
    Console(width=120).print(table)
    print(json.dumps(gains))


if __name__ == "__main__":
    main()
