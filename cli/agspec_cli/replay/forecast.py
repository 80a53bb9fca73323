"""Implements `agspec replay --drafter`, which forecasts from logs what AgSpec would add to a model drafter.

A Reading holds the logs as they were read, and a Lab replays their sessions under a drafting method.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import typer
from rich.table import Table

from agspec_cli.replay.reading import Reading
from agspec_cli.terminal import Terminal
from agspec_core.offline.replay.forecast import DRAFTER_COST, Forecast, Forecaster, parse_acceptance
from agspec_core.offline.replay.lab import Lab
from agspec_core.policies.cost import LIGHT, LOADED, Cost
from agspec_proto.errors import UserError

PASSES = 3
"""A forecast replays the episodes at most this many times."""
_MAX_MISMATCH = 0.05  # A warning follows if the simulated tokens a step are off by more than this fraction.


def acceptance(text: str) -> tuple[float, ...]:
    try:
        return parse_acceptance(text)
    except ValueError as error:
        raise UserError(f"--drafter: {error}") from error


def run(lab: Lab, rates: Sequence[float], cost: Cost | None, width: int) -> dict[Cost, Forecast]:
    """Forecasts drafts of up to `width` tokens at one `cost` of verifying, or with None at light and at heavy load."""
    forecaster = Forecaster(lab, len(rates))
    return {each: forecaster.forecast(rates, each.within(width)) for each in ([cost] if cost else [LIGHT, LOADED])}


def show(reading: Reading, rates: Sequence[float], forecasts: Mapping[Cost, Forecast], *, as_json: bool) -> None:
    if as_json:
        no_gain = {"gain": None} if reading.too_short else {}
        by_cost = {cost.name: _figures(forecast, cost) | no_gain for cost, forecast in forecasts.items()}
        typer.echo(json.dumps({"modelled": True, "acceptance": rates, "costs": by_cost} | reading.as_json()))
        return
    console = Terminal(soft_wrap=True)
    gains = " and ".join(f"{forecast.gain(cost):.2f}x at cost {cost.name}" for cost, forecast in forecasts.items())
    lead = reading.too_short or f"Modelled, not timed: with AgSpec your drafter would decode {gains}."
    console.print("\n".join([lead, *reading.notes()]))
    if reading.too_short:
        return
    table = Table("cost", "drafts", "tokens/step", "AgSpec's share", "over plain")
    for cost, forecast in forecasts.items():
        fraction = f"{forecast.retrieval_accepted / max(1, forecast.merged.accepted):.0%}"
        for name, totals, ours in (("drafter", forecast.alone, ""), ("with AgSpec", forecast.merged, fraction)):
            table.add_row(cost.name, name, f"{totals.accept_len:.2f}", ours, f"{forecast.speedup(totals, cost):.2f}x")
    console.print(table)
    console.print(
        f"The drafter is simulated, and costs {DRAFTER_COST:g} of a step for each of its {len(rates)} tokens."
    )
    simulated = next(iter(forecasts.values())).alone.accept_len
    given = 1 + sum(rates)
    if abs(simulated / given - 1) > _MAX_MISMATCH:
        console.print(
            f"On these logs it could not be brought to your {given:.2f} tokens a step, "
            f"so the gain is likely to be too {'low' if simulated > given else 'high'}."
        )


def _figures(forecast: Forecast, cost: Cost) -> dict[str, Any]:
    sides = {"drafter": forecast.alone, "with_agspec": forecast.merged}
    return {
        "gain": forecast.gain(cost),
        "retrieval_accepted": forecast.retrieval_accepted,
        **{
            name: {"tokens": totals.tokens, **vars(totals), "speedup": forecast.speedup(totals, cost)}
            for name, totals in sides.items()
        },
    }
