"""Replay recorded agent sessions through real vLLM, and time each drafting method on the wall clock."""

import argparse
import json
import math
import random
import statistics
import sys
import tempfile
from array import array
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from rich.console import Console
from rich.table import Table

import workloads
from agspec_core.cost import LOADED
from agspec_core.global_corpus import write_corpus
from agspec_core.records import FileError
from agspec_core.replay.lab import Lab
from agspec_core.replay.player import Player
from agspec_core.trajectory import Recording
from engine_run import METHODS, POLICIES, Job, Result, run

Pairs = list[tuple[Result, Result]]
"""For each repeat: AgSpec's run, and the other method's beside it."""
Results = dict[int, dict[str, Pairs]]
"""By concurrent sessions and the other method."""

# The default budget, which keeps a whole run under half an hour on two cores.
SESSION_TOKENS, RUN_TOKENS = 5500, 20_000
_T_975 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # By degrees of freedom, from 1.


def choose(recordings: Sequence[Recording], slots: int, slot_tokens: int) -> list[Recording]:
    """The first sessions, in whole calls, up to `slots * slot_tokens` output tokens.

    No session gets more than one slot's share, or a long one would end the run decoding alone.
    """
    chosen = []
    left = slots * slot_tokens
    for recording in recordings:
        if count := workloads.calls_within(recording, min(left, slot_tokens)):
            chosen.append(Recording(recording.trajectory, recording.calls[:count]))
            left -= chosen[-1].token_count
        if left < slot_tokens / 2:
            break
    return chosen


def shuffled(recording: Recording, token_count: int) -> Recording:
    """One call that writes the session's tokens in random order: short matches abound, and none goes on."""
    tokens = [token for call in recording.calls for token in call.output]
    output = array("I", random.Random(0).sample(tokens, min(token_count, len(tokens))))
    first = recording.calls[0]
    return replace(recording, calls=(replace(first, thread=first.prompt[-64:], prompt_len=64, output=output),))


def ratio(pairs: Pairs) -> tuple[float, list[float] | None]:
    """The geometric mean over the repeats, and its 95% interval."""
    logs = [math.log(ours.tokens_per_second / theirs.tokens_per_second) for ours, theirs in pairs]
    mean = statistics.fmean(logs)
    if len(logs) < 2:
        return round(math.exp(mean), 3), None
    reach = _T_975[min(len(logs) - 1, len(_T_975)) - 1] * statistics.stdev(logs) / math.sqrt(len(logs))
    return round(math.exp(mean), 3), [round(math.exp(mean + sign * reach), 3) for sign in (-1, 1)]


def flags(lab: Lab, method: str, folder: Path) -> list[str]:
    """Give the sidecar what `agspec replay --history` makes of the history."""
    if (policy := POLICIES.get(method)) is None:
        return []
    flags = ["--policy", policy]
    if lab.history:
        outputs = (call.output for recording in lab.history for call in recording.calls)
        write_corpus(folder / "corpus", outputs, workloads.tokenizer(), "tekken")
        flags += ["--corpus", str(folder / "corpus")]
    if lab.history and policy == "paper":
        lab.profile(LOADED).write(folder / "profile")
        flags += ["--profile", str(folder / "profile")]
    return flags


def both(pairs: Pairs, figure: Callable[[Result], float], style: str) -> str:
    return " / ".join(format(statistics.fmean(map(figure, side)), style) for side in zip(*pairs, strict=True))


def report(results: Results, predicted_steps: dict[int, int]) -> None:
    columns = "sessions", "against", "runs", "tokens/s", "tokens/step", "waiting", "AgSpec is", "95% interval"
    table = Table(*columns, caption="Pairs of figures are AgSpec's, then the other method's.")
    ratios: dict[str, dict[int, float]] = {}
    intervals: dict[str, dict[int, list[float] | None]] = {}
    for concurrency, by_method in results.items():
        for method, pairs in by_method.items():
            mean, interval = ratio(pairs)
            ratios.setdefault(f"vs_{method}", {})[concurrency] = mean
            intervals.setdefault(f"vs_{method}", {})[concurrency] = interval
            table.add_row(
                str(concurrency),
                method,
                str(len(pairs)),
                both(pairs, lambda each: each.tokens_per_second, ".1f"),
                both(pairs, lambda each: each.tokens / each.steps, ".2f"),
                both(pairs, lambda each: each.draft_seconds / each.seconds, ".1%"),
                f"{mean:.3f}x",
                " to ".join(f"{end:.3f}" for end in interval or ()),
            )
        table.add_section()
    Console(width=120).print(table)
    steps_vs_replay = {}
    for concurrency, predicted in predicted_steps.items():
        steps = results[concurrency]["paper"][0][1].steps
        steps_vs_replay[concurrency] = round(steps / predicted, 4)
        print(f"paper, {concurrency} at once: vLLM took {steps} steps, and replay predicts {predicted}")
    details = {
        concurrency: {method: [list(map(asdict, pair)) for pair in pairs] for method, pairs in by_method.items()}
        for concurrency, by_method in results.items()
    }
    print(json.dumps(ratios | {"intervals": intervals, "steps_vs_replay": steps_vs_replay, "runs": details}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="a folder with eval.jsonl.gz, or a workload file")
    parser.add_argument("--sessions", type=int, nargs="+", default=[1, 8], help="how many run at once")
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, help="to run beside AgSpec; default: suffix, then plain and ngram once"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--nothing-to-copy", action="store_true", help="shuffle the tokens of each session's replies")
    parser.add_argument("--tokens", type=int, help="output tokens for each concurrent session")
    parser.add_argument("--no-history", action="store_true", help="give no method the workload's history file")
    parser.add_argument("--wait-indexed", action="store_true", help="hold each call until its files are indexed")
    options = parser.parse_args()
    try:
        is_folder = options.workload.is_dir()
        recordings = workloads.recordings(options.workload / "eval.jsonl.gz" if is_folder else options.workload)
        history = workloads.history(options.workload) if is_folder and not options.no_history else []
    except FileError as error:
        sys.exit(f"error: {error}")
    # The stand-in model has none of the recorded names, so it gets the caps over all models.
    recordings = [replace(each, trajectory=replace(each.trajectory, model="")) for each in recordings]

    results: Results = {}
    predicted_steps = {}
    for concurrency in options.sessions:
        slot_tokens = options.tokens or min(SESSION_TOKENS, RUN_TOKENS // concurrency)
        pool = [shuffled(each, slot_tokens) for each in recordings] if options.nothing_to_copy else recordings
        lab = Lab(Player(workloads.tokenizer()), choose(pool, concurrency, slot_tokens), history)
        if len(lab.recordings) < concurrency:
            sys.exit(f"error: {concurrency} sessions at once, but only {len(lab.recordings)} fit --tokens")
        methods = [method for method in options.methods or ["suffix"] if method != "agspec"] * options.repeats
        if "paper" in methods:
            predicted_steps[concurrency] = lab.run("paper", LOADED).totals().steps
        for method in methods if options.methods else [*methods, "plain", "ngram"]:
            pairs = results.setdefault(concurrency, {}).setdefault(method, [])
            order = -1 if len(pairs) % 2 else 1
            with tempfile.TemporaryDirectory(prefix="agspec-") as folder:
                jobs = [
                    Job(
                        each, concurrency, lab.recordings, history, flags(lab, each, Path(folder)), options.wait_indexed
                    )
                    for each in ("agspec", method)
                ]
                ours, theirs = run(jobs[::order])[::order]
            pairs.append((ours, theirs))
            print(f"{concurrency} at once: {ours.seconds:.1f} s, and {method} {theirs.seconds:.1f} s", file=sys.stderr)
    report(results, predicted_steps)


if __name__ == "__main__":
    main()
