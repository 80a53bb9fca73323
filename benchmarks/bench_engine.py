"""`agspec bench` on workload folders and models with random weights, with the options that our own figures need."""

import argparse
import json
import random
import sys
from array import array
from dataclasses import replace
from pathlib import Path

import workloads
from agspec_cli import inputs
from agspec_cli.bench import report, stand_in
from agspec_cli.bench.command import find_model
from agspec_cli.bench.methods import METHODS
from agspec_cli.bench.race import Race, RaceError
from agspec_core.offline.trajectory import Episode
from agspec_proto.files.text import FileError


def shuffled(episode: Episode, token_count: int) -> Episode:
    """Returns an episode whose one call writes the tokens shuffled, so that short matches abound and none goes on."""
    tokens = [token for call in episode.calls for token in call.output]
    output = array("I", random.Random(0).sample(tokens, min(token_count, len(tokens))))
    first = episode.calls[0]
    # A call's prompt is the first `prompt_len` tokens of its `thread`, which is the agent's whole conversation.
    return replace(episode, calls=(replace(first, thread=first.prompt[-64:], prompt_len=64, output=output),))


def bench(options: argparse.Namespace) -> None:
    episodes, history = workloads.pooled(options.workload, workloads.tokenizer())
    history = [] if options.no_history else history
    model = find_model(options.model)
    chosen = options.methods or (["plain", "suffix", "suffix-best"] if model.gpu else None)
    repeats = [[method for method in chosen or ["suffix"] if method != "agspec"]] * options.repeats
    if not chosen:
        repeats.append(["plain", "ngram"])
    # A race runs AgSpec beside each other method, and a heat is its runs at one number of concurrent sessions.
    race = Race(
        model, workloads.tokenizer(), history, repeats, inputs.messages.print, options.share, options.wait_indexed
    )
    heats = []
    for sessions in options.sessions or ([1, 16] if model.gpu else [1, 8]):
        tokens = options.tokens or race.tokens_for(sessions)
        pool = [shuffled(each, tokens) for each in episodes] if options.nothing_to_copy else episodes
        heats.append(replace(race.prepare(pool, sessions * options.waves, tokens), sessions=sessions))
    for heat in heats:
        race.run(heat)
    if not all(heat.pairs for heat in heats):
        raise RaceError("none of the other methods runs here")
    report.show(race, heats)
    print(json.dumps(report.as_json(race, heats)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workload", type=Path, nargs="+", help="a folder with eval.jsonl.gz, or a workload file; several are pooled"
    )
    parser.add_argument("--model", choices=stand_in.MODELS, help="default: 24b on a GPU, and otherwise stand-in")
    parser.add_argument("--sessions", type=int, nargs="+", help="how many run at once; default: 1 8, or on a GPU 1 16")
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=[each for each in METHODS if not each.endswith("drafter")],
        help="to run beside AgSpec; default: suffix, then plain and ngram once; on a GPU plain, suffix and suffix-best",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--nothing-to-copy", action="store_true", help="shuffle the tokens of each session's replies")
    parser.add_argument("--tokens", type=int, help="output tokens for each concurrent session")
    parser.add_argument("--waves", type=int, default=1, help="sessions in turn on each slot, to keep the batch full")
    parser.add_argument("--no-history", action="store_true", help="give no method the workload's history file")
    parser.add_argument("--share", action="store_true", help="run AgSpec with --share")
    parser.add_argument("--wait-indexed", action="store_true", help="hold each call until its files are indexed")
    try:
        bench(parser.parse_args())
    except (FileError, RaceError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
