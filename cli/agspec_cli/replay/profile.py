"""`agspec profile` replays logs to find the cap, the longest draft that pays, for each model and agent role."""

from dataclasses import replace
from pathlib import Path

import typer
from rich.table import Table

from agspec_cli import inputs
from agspec_cli.policy import cost_of, index_of
from agspec_cli.terminal import Terminal
from agspec_core.offline.replay.lab import Lab
from agspec_core.offline.replay.player import Player
from agspec_core.offline.spelling import Speller
from agspec_core.policies.cost import LOADED
from agspec_core.policies.profile import ALL
from agspec_core.text.tokenizer import fingerprint
from agspec_proto.settings import Settings


def measure(settings: Settings, logs: list[Path], output: Path) -> None:
    with inputs.progress_bar() as progress:
        inputs.refuse_overwrite(output, logs)
        trajectories = inputs.read_logs(logs)
        # No model is named, so the tokenizer and the chat template come from the settings or the logs.
        _, loaded = inputs.tokenizer_for(settings.tokenizer, None, trajectories)
        episodes = inputs.episodes(trajectories, loaded, Speller(None, settings.tokenizer, inputs.warn))
        task = progress.add_task("Profiling", total=sum(episode.token_count for episode in episodes))
        player = Player(loaded, index_of(settings), lambda tokens: progress.advance(task, tokens))
        measured = Lab(player, episodes).profile(cost_of(settings) or LOADED)
        replace(measured, tokenizer_fingerprint=fingerprint(loaded)).write(output)

    table = Table("model", "role", "steps", "first token agrees", "cap")
    for model, roles in measured.curves.items():
        for role, curve in roles.items():
            model_name = "all" if model == ALL else model
            role_name = "shared" if role == ALL else role
            table.add_row(model_name, role_name, f"{curve.steps:,}", f"{curve.survival[0]:.0%}", str(curve.cap))
    Terminal().print(table)
    typer.echo(f"Wrote {output}, for the cost {measured.cost.name}.")
