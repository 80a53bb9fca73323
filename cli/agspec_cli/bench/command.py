"""`agspec bench` races AgSpec against other drafting methods, with one heat for each number of sessions at once."""

import itertools
import json
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import typer

from agspec_adapters.vllm.bench import flags as vllm_flags
from agspec_adapters.vllm.setup import drafter
from agspec_adapters.vllm.versions import check_version, has_v2_runner, installed_version
from agspec_cli import inputs
from agspec_cli.bench import report, stand_in
from agspec_cli.bench.methods import METHODS, SUFFIX_SETTINGS, Model
from agspec_cli.bench.race import Race, RaceError
from agspec_cli.bench.runs import new_process, takes_turns
from agspec_core.offline import model_files
from agspec_core.offline.replay import peer
from agspec_core.text.tokenizer import Caching, load_tokenizer
from agspec_proto.errors import UserError
from agspec_proto.files.storage import replacing


def run(
    arguments: list[str],
    sessions: str,
    methods: str | None,
    repeats: int,
    tokens: int | None,
    history: list[Path],
    temperature: float,
    html: Path | None,
    *,
    share: bool,
    as_json: bool,
) -> None:
    named = list(itertools.takewhile(lambda each: not each.startswith("-"), arguments))
    if len(named) < 2:
        raise UserError("name the model and then the logs, before any of vLLM's flags")
    if not all(each.strip().isdecimal() and int(each) for each in sessions.split(",")):
        raise UserError(f"--sessions takes counts from 1, such as 1,8, not {sessions!r}")
    logs = list(map(Path, named[1:]))
    loads = sorted(set(map(int, sessions.split(","))))
    chosen = list(dict.fromkeys(each.strip() for each in methods.split(","))) if methods else []
    if unknown := [each for each in chosen if each not in METHODS]:
        raise UserError(f"unknown method {unknown[0]!r}; choose from {', '.join(METHODS)}")
    if missing := [path for path in [*logs, *history, *([html.parent] if html else ())] if not path.exists()]:
        raise UserError(f"{missing[0]}: no such file or folder")
    with inputs.progress_bar() as progress:
        if html:
            inputs.refuse_overwrite(html, [*logs, *history], "--html")
        task = progress.add_task("Racing", total=None)

        def tell(line: str) -> None:
            progress.advance(task)
            done = progress.tasks[task].completed
            minutes = (time.monotonic() - started) / done * (runs - done) / 60
            if minutes > 0:
                line += f"; about {math.ceil(minutes)} min to go"
            inputs.messages.print(line)

        model = find_model(named[0], arguments[len(named) :])
        if not chosen:
            model = with_own_head(model)
        rivals = _rivals(model, chosen)
        # The built-in models have random weights and Mistral's vocabulary, whose tokenizer is called Tekken.
        tokenizer_name = "tekken" if model.name in stand_in.MODELS else model.arguments.get("tokenizer", model.name)
        tokenizer = Caching(load_tokenizer(tokenizer_name))
        episodes = inputs.episodes(inputs.read_logs(logs), tokenizer)
        past = inputs.episodes(inputs.read_logs(history), tokenizer)
        race = Race(model, tokenizer, past, [rivals] * repeats, tell, share=share, temperature=temperature)
        heats = [race.prepare(episodes, load, tokens) for load in loads]
        runs_per_repeat = len(rivals) if takes_turns(model) else len(rivals) + 1
        runs = len(loads) * repeats * runs_per_repeat
        if "suffix-best" in rivals:
            runs += len(loads) * len(SUFFIX_SETTINGS)
        progress.update(task, total=runs)
        inputs.messages.print(f"Racing agspec against {', '.join(rivals)}: {runs} runs, each on a new engine.")
        started = time.monotonic()
        heats, unfinished = race.run_all(heats)
        if not heats:
            raise unfinished or RaceError("none of the other methods runs here")
        progress.stop()
        if as_json:
            typer.echo(json.dumps(report.as_json(race, heats)))
        else:
            report.show(race, heats)
        if html:
            with replacing(html) as file:
                file.write(report.page(race, heats).encode())
        if unfinished:
            raise RaceError(f"the results above are partial: {unfinished}")


def find_model(name: str | None, flags: Sequence[str] = ()) -> Model:
    """Returns the model to race. The default has random weights: `24b` on a GPU, or else the tiny `stand-in`."""
    check_version(installed_version())
    with new_process() as process:
        gpu = process.submit(vllm_flags.gpu_name).result()
        name = name or ("24b" if gpu else "stand-in")
        arguments = process.submit(vllm_flags.parse, name, flags).result() if flags else {"model": name}
    if name in stand_in.MODELS and name != "stand-in" and not gpu:
        raise RaceError(f"the model {name} needs a GPU, and the installed vLLM finds none")
    has_random_weights = name in stand_in.MODELS or arguments.get("load_format") == "dummy"
    return Model(name, flags, arguments, gpu, forced=has_random_weights)


def with_own_head(model: Model) -> Model:
    """Returns the model with its checkpoint's MTP head as the drafter, unless the user has given a drafter."""
    if model.has_drafter or model.forced or not has_v2_runner(installed_version()):
        return model
    speculation = drafter.for_own_head(model_files.configuration(model.name))
    if not speculation:
        return model
    inputs.messages.print("This model has an MTP head, so that is raced too.")
    flags = [*model.flags, "--speculative-config", speculation]
    return replace(model, flags=flags, arguments={**model.arguments, "speculative_config": json.loads(speculation)})


def _rivals(model: Model, chosen: list[str]) -> list[str]:
    if not model.has_drafter and any(each.endswith("drafter") for each in chosen):
        raise RaceError("the methods with a drafter need its --speculative-config")
    if chosen:
        return [each for each in chosen if each != "agspec"] or ["plain"]
    has_suffix = has_v2_runner(installed_version()) or peer.is_installed()
    if not has_suffix:
        inputs.messages.print(f"Racing ngram in place of suffix: {peer.INSTALL_HINT}.")
    rivals = ["plain", "suffix" if has_suffix else "ngram"]
    if model.has_drafter:
        rivals += ["drafter", "agspec+drafter"]
    return rivals
