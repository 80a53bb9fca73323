"""`agspec replay`: estimates the speed-up of drafting policies on agents' logs, without running a model.

The `history` is other sessions' logs, which are not measured, but whose replies drafts copy. A `cost` is the fraction
of a step that verifying one drafted token takes, and the `width` is the longest draft that the engine has room for.
"""

import json
from pathlib import Path

import typer

from agspec_cli import inputs
from agspec_cli.policy import cost_of, index_of
from agspec_cli.replay import answer, forecast, page
from agspec_cli.replay.reading import Reading
from agspec_cli.replay.report import Report
from agspec_core.offline.replay import peer, verdict
from agspec_core.offline.replay.lab import Lab
from agspec_core.offline.replay.labels import DEFAULT_POLICY, LABELS
from agspec_core.offline.replay.player import Player
from agspec_core.policies.cost import LOADED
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
    details: bool,
) -> None:
    if drafter is not None and (policy or settings.index or html):
        raise UserError("--drafter forecasts the default policy alone, so it takes no --policy, --index or --html")
    acceptance = None if drafter is None else forecast.acceptance(drafter)
    details = details or bool(policy or settings.index or settings.cost) or as_json
    names = _policies(policy, "paper" if settings.index else DEFAULT_POLICY) if details else [DEFAULT_POLICY]
    if settings.share and names[0] != DEFAULT_POLICY:
        raise UserError("--share is for the policy `adaptive`")
    logs, history = _split_workload(logs, history)
    with inputs.progress_bar() as progress:
        if html:
            inputs.refuse_overwrite(html, [*logs, *history], "--html")
        reading = Reading(logs, history, settings, model)
        task = progress.add_task("Replaying")
        player = Player(reading.tokenizer, index_of(settings), lambda done: progress.advance(task, done))
        lab = Lab(player, reading.episodes, reading.history, share_bytes=settings.share_bytes)
        width = reading.width.tokens
        if acceptance:
            progress.update(task, total=forecast.PASSES * reading.tokens)
            forecasts = forecast.run(lab, acceptance, cost_of(settings), width)
            progress.stop()
            return forecast.show(reading, acceptance, forecasts, as_json=as_json)

        is_judged = not reading.too_short and bool(html or not (as_json and policy))
        passes = len(names)
        if is_judged:
            passes += answer.PASSES
        if is_judged and details:
            passes += verdict.PASSES
        progress.update(task, total=passes * reading.tokens)
        cost = (cost_of(settings) or LOADED).within(width)
        report = Report(reading, cost, {name: lab.run(name, cost) for name in names})
        if is_judged:
            share_bytes = settings.share_bytes or Settings({"share": "1"}, use_file=False).share_bytes
            report.answer = answer.Answer.of(lab, share_bytes, width, reading.model)
        if is_judged and details:
            report.loads = verdict.loads(lab, "paper" if names[0] == "paper" else DEFAULT_POLICY, width)
        if html:
            with replacing(html) as file:
                file.write(page.html_of(report, lab.profile(cost) if details else None).encode())

    if as_json:
        typer.echo(json.dumps(report.as_json() | {"index": player.index_kind.name, "share": settings.share}))
    else:
        report.show(details=details)


def _policies(name: str | None, first: str) -> list[str]:
    """Returns the policies to replay. The report shows the first in detail."""
    if name is None:
        others = ["sam-decoding", "fastcoder", "rest", "pld"]
        if peer.is_installed():
            others.insert(0, "suffix-decoding")
        return list(dict.fromkeys([first, "adaptive", "paper", *others]))
    if name not in LABELS:
        raise UserError(f"unknown policy {name!r}; choose from {', '.join(LABELS)}")
    if name.startswith("suffix-decoding") and not peer.is_installed():
        raise UserError(peer.INSTALL_HINT)
    return [name]


def _split_workload(logs: list[Path], history: list[Path]) -> tuple[list[Path], list[Path]]:
    """Returns the logs to measure and the history. A lone folder with one `eval.*` and one `history.*` gives both."""
    evals = sorted(logs[0].glob("eval.*"))
    histories = sorted(logs[0].glob("history.*"))
    if len(logs) != 1 or len(evals) != 1 or len(histories) != 1:
        return logs, history
    history = history or histories
    inputs.messages.print(f"Measuring on {evals[0]}, with {', '.join(map(str, history))} as the history.")
    return evals, history
