"""The modelled speed-up at light load by draft width: alone, and over a simulated model drafter 3 deep."""

import argparse
import statistics
from pathlib import Path

from rich.console import Console
from rich.table import Table

import workloads
from agspec_core.offline.replay.forecast import Forecaster
from agspec_core.offline.replay.lab import Lab
from agspec_core.policies.cost import LIGHT
from bench_drafter import CURVES, SESSIONS

WIDTHS = (4, 7, 15, 29, 64)


def measure(folder: Path) -> list[tuple[float, float]]:
    lab, curve = workloads.lab(folder), CURVES["3 deep"]
    forecaster = Forecaster(Lab(lab.player, lab.episodes[:SESSIONS], lab.history), len(curve))
    return [
        (lab.run("adaptive", cost).totals().speedup(cost), forecaster.forecast(curve, cost).gain(cost))
        for cost in map(LIGHT.within, WIDTHS)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=workloads.folders)
    by_width = list(zip(*workloads.for_each(measure, parser.parse_args().workloads).values(), strict=True))
    table = Table("width", *map(str, WIDTHS), caption="Modelled. Geometric means over the workloads.")
    for column, name in enumerate(("alone", "over a drafter 3 deep")):
        table.add_row(name, *(f"{statistics.geometric_mean(each[column] for each in row):.3f}" for row in by_width))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
