"""`agspec replay`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer
from rich.table import Table

from agspec_adapters.vllm.setup.width import Width
from agspec_cli import inputs
from agspec_cli.html import replay_page
from agspec_cli.policy import cost_of, index_of
from agspec_cli.replay import forecast, width
from agspec_cli.replay.reading import Reading
from agspec_cli.terminal import Terminal, terminal_table
from agspec_core.corpora.live import Corpus
from agspec_core.offline.replay import peer, verdict
from agspec_core.offline.replay.lab import Lab
from agspec_core.offline.replay.labels import DEFAULT_POLICY, LABELS
from agspec_core.offline.replay.player import Player
from agspec_core.offline.replay.score import Score, Totals
from agspec_core.offline.spelling import Speller
from agspec_core.policies.cost import LOADED, Cost
from agspec_core.text.tokenizer import Caching
from agspec_proto.errors import UserError
from agspec_proto.files.storage import replacing
from agspec_proto.settings import Settings


def run(
    settings: Settings,
    logs: list[Path],
    history: list[Path],
    policy: str | None,
    drafter: str | None,
    model: str | None,
    html: Path | None,
    *,
    as_json: bool,
) -> None:
    if drafter is not None and (policy or settings.index or html):
        raise UserError("--drafter forecasts the default policy alone, so it takes no --policy, --index or --html")
    acceptance = None if drafter is None else forecast.acceptance(drafter)
    names = [] if acceptance else _policies(policy, "paper" if settings.index else DEFAULT_POLICY)
    if settings.share and names[:1] not in ([], [DEFAULT_POLICY]):
        raise UserError("--share is for the policy `adaptive`")
    cost, index = cost_of(settings), index_of(settings)
    logs, history = _split_workload(logs, history)
    with inputs.progress_bar() as progress:
        if html:
            inputs.refuse_overwrite(html, [*logs, *history], "--html")
        tokenizer_name, loaded = inputs.tokenizer_or_default(settings.tokenizer)
        speller = Speller(model, settings.tokenizer, inputs.warn)
        episodes, past = inputs.episodes(logs, loaded, speller), inputs.episodes(history, loaded, speller)
        reading = Reading(episodes, past)
        has_verdict = not (acceptance or reading.too_short) and (html or not (as_json and policy))
        if {each.trajectory.calls for each in episodes} & {each.trajectory.calls for each in past}:
            inputs.warn("some sessions are also in the history, which inflates every figure")

        tokens = sum(each.token_count for each in episodes)
        total = forecast.PASSES * tokens if acceptance else len(names) * tokens + sum(each.token_count for each in past)
        task = progress.add_task("Replaying", total=total + verdict.PASSES * tokens * bool(has_verdict))
        lab = Lab(
            Player(Caching(loaded), index, lambda done: progress.advance(task, done)),
            episodes,
            past,
            share_bytes=settings.share_bytes,
        )
        calls = sum(len(each.calls) for each in episodes)
        summary = f"{len(episodes)} sessions, {calls:,} calls, {tokens:,} tokens ({tokenizer_name})"
        summary += f", {len(past)} sessions of history"
        models = [model] if model else [settings.tokenizer or "", *(each.trajectory.model for each in episodes)]
        widest = Width(settings.cap, "set by `cap`") if settings.cap else width.usual(models)
        summary += f", width {widest.tokens} ({widest.reason})"
        if acceptance:
            forecasts = forecast.run(lab, acceptance, cost, widest.tokens)
            progress.stop()
            return forecast.show(summary, reading, acceptance, forecasts, as_json=as_json)
        cost, ours = (cost or LOADED).within(widest.tokens), "paper" if names[0] == "paper" else DEFAULT_POLICY
        loads = verdict.loads(lab, ours, widest.tokens) if has_verdict else []
        scores = {name: lab.run(name, cost) for name in names}
        summary += f", cost {cost.name}, index {index.name}" + ", replies shared" * settings.share
        lead = verdict.sentence(loads) if loads else reading.too_short
        notes = [summary, *reading.notes()]
        if html:
            with replacing(html) as file:
                file.write(replay_page.page(lead, loads, notes, scores, cost, lab.profile(cost), loaded).encode())

    if as_json:
        setting = {"index": index.name, "sessions": len(episodes), "share": settings.share, "width": widest.tokens}
        by_load = {"loads": [vars(load) | {"gain": load.gain} for load in loads]} if loads else {}
        typer.echo(json.dumps(_as_json(scores, cost) | setting | reading.as_json() | by_load))
    else:
        _print_tables(lead, loads, notes, scores, cost)


def _policies(name: str | None, first: str) -> list[str]:
    """The first is the one that is shown in detail."""
    if name is None:
        if not peer.is_installed():
            inputs.messages.print(f"Left out: {peer.INSTALL_HINT}.")
        others = ["suffix-decoding"] * peer.is_installed() + ["sam-decoding", "fastcoder", "rest", "pld"]
        return list(dict.fromkeys([first, "adaptive", "paper", *others]))
    if name not in LABELS:
        raise UserError(f"unknown policy {name!r}; choose from {', '.join(LABELS)}")
    if name.startswith("suffix-decoding") and not peer.is_installed():
        raise UserError(peer.INSTALL_HINT)
    return [name]


def _split_workload(logs: list[Path], history: list[Path]) -> tuple[list[Path], list[Path]]:
    """A folder with one `eval.*` and one `history.*` means just that."""
    evals, histories = sorted(logs[0].glob("eval.*")), sorted(logs[0].glob("history.*"))
    if len(logs) != 1 or len(evals) != 1 or len(histories) != 1:
        return logs, history
    history = history or histories
    inputs.messages.print(f"Measuring on {evals[0]}, with {', '.join(map(str, history))} as the history.")
    return evals, history


def _figures(totals: Totals, cost: Cost) -> dict[str, Any]:
    return {"tokens": totals.tokens, **vars(totals), "speedup": totals.speedup(cost)}


def _as_json(scores: Mapping[str, Score], cost: Cost) -> dict[str, Any]:
    name, score = next(iter(scores.items()))
    return {
        "policy": name,
        "cost": cost.per_token,
        "calls": len(score.calls),
        **_figures(score.totals(), cost),
        "roles": {role: _figures(totals, cost) for role, totals in score.by_call(lambda call: call.role).items()},
        "corpora": {
            Corpus(corpus).name.lower(): _figures(totals, cost) for corpus, totals in score.by_corpus().items()
        },
        "policies": {each: _figures(other.totals(), cost) for each, other in scores.items()},
    }


def _print_tables(
    lead: str, loads: list[verdict.Load], notes: list[str], scores: Mapping[str, Score], cost: Cost
) -> None:
    console = Terminal()

    def table(heading: str, rows: Mapping[str, Totals]) -> None:
        shown = Table(heading)
        for column in ("tokens", "steps", "tokens/step", "accepted", "speed-up"):
            shown.add_column(column, justify="right", no_wrap=True)
        for label, totals in rows.items():
            accepted = f"{totals.accepted / totals.drafted:.0%}" if totals.drafted else ""
            counts = f"{totals.tokens:,}", f"{totals.steps:,}", f"{totals.accept_len:.2f}"
            shown.add_row(label, *counts, accepted, f"{totals.speedup(cost):.2f}x")
        console.print(shown)

    name, score = next(iter(scores.items()))
    console.print(lead, soft_wrap=True)
    if loads:
        console.print(terminal_table(verdict.table(loads)))
    console.print("\n".join(notes), soft_wrap=True)
    table(f"{name}, by role", score.by_call(lambda call: call.role))
    if not name.startswith("suffix-decoding"):  # It does not say which tree a draft came from.
        table(f"{name}, by corpus", {Corpus(key).name.lower(): totals for key, totals in score.by_corpus().items()})
    table("policy", {each: other.totals() for each, other in scores.items()})
    for each in scores:
        console.print(f"{each}: {LABELS[each]}", style="dim")
    console.print(f"Speed-ups are modelled, not timed: tokens / (steps + {cost.per_token:g} * drafted tokens).")
