"""Replay recorded agent sessions through real vLLM, and time each drafting method on the wall clock."""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Sequence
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

Results = dict[int, dict[str, Result]]

# The default budget, which keeps a whole run under half an hour on two cores.
SESSION_TOKENS, RUN_TOKENS = 5500, 20_000


def choose(recordings: Sequence[Recording], slots: int, slot_tokens: int) -> list[Recording]:
    """The first sessions, in whole calls, up to `slots * slot_tokens` output tokens.

    No session gets more than one slot's share, or a long one would end the run decoding alone.
    """
    chosen = []
    left = slots * slot_tokens
    for recording in recordings:
        ends = itertools.accumulate(len(call.output) for call in recording.calls)
        if count := sum(end <= min(left, slot_tokens) for end in ends):
            chosen.append(Recording(recording.trajectory, recording.calls[:count]))
            left -= chosen[-1].token_count
        if left < slot_tokens / 2:
            break
    return chosen


def sidecar_flags(lab: Lab, policy: str, folder: Path) -> list[str]:
    """Give the sidecar what `agspec replay --history` makes of the history."""
    flags = ["--policy", policy]
    if lab.history:
        outputs = (call.output for recording in lab.history for call in recording.calls)
        write_corpus(folder / "corpus", outputs, workloads.tokenizer(), "tekken")
        flags += ["--corpus", str(folder / "corpus")]
    if lab.history and policy == "paper":
        lab.profile(LOADED).write(folder / "profile")
        flags += ["--profile", str(folder / "profile")]
    return flags


def report(results: Results, predicted_steps: dict[tuple[str, int], int]) -> None:
    table = Table("sessions", "method", "tokens", "tokens/s", "vs plain", "tokens/step", "waiting")
    for concurrency, by_method in results.items():
        plain = by_method.get("plain")
        for method, result in by_method.items():
            table.add_row(
                str(concurrency),
                method,
                str(result.tokens),
                f"{result.tokens_per_second:.1f}",
                f"{result.tokens_per_second / plain.tokens_per_second:.2f}x" if plain else "",
                f"{result.tokens / result.steps:.2f}",
                f"{result.draft_seconds / result.seconds:.2%}",
            )
        table.add_section()
    Console().print(table)
    steps_vs_replay: dict[str, dict[int, float]] = {}
    for (method, concurrency), predicted in predicted_steps.items():
        steps = results[concurrency][method].steps
        steps_vs_replay.setdefault(method, {})[concurrency] = round(steps / predicted, 4)
        print(f"{method}, {concurrency} at once: vLLM took {steps} steps, and replay predicts {predicted}")

    def ratios(ours: str) -> dict[str, dict[int, float]]:
        return {
            f"vs_{other}": {
                concurrency: round(by_method[ours].tokens_per_second / by_method[other].tokens_per_second, 3)
                for concurrency, by_method in results.items()
                if {ours, other} <= by_method.keys()
            }
            for other in METHODS
            if other not in POLICIES
        }

    runs = {key: {method: asdict(result) for method, result in value.items()} for key, value in results.items()}
    details = {"adaptive": ratios("adaptive"), "steps_vs_replay": steps_vs_replay, "runs": runs}
    print(json.dumps(ratios("agspec") | details))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="a folder with eval.jsonl.gz, or a workload file")
    parser.add_argument("--sessions", type=int, nargs="+", default=[1, 8], help="how many run at once")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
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
        lab = Lab(Player(workloads.tokenizer()), choose(recordings, concurrency, slot_tokens), history)
        if len(lab.recordings) < concurrency:
            sys.exit(f"error: {concurrency} sessions at once, but only {len(lab.recordings)} fit --tokens")
        for method in options.methods:
            with tempfile.TemporaryDirectory(prefix="agspec-") as folder:
                flags = []
                if policy := POLICIES.get(method):
                    flags = sidecar_flags(lab, policy, Path(folder))
                    predicted_steps[method, concurrency] = lab.run(policy, LOADED).totals().steps
                result = run(Job(method, concurrency, lab.recordings, history, flags, options.wait_indexed))
            results.setdefault(concurrency, {})[method] = result
            print(f"{method}, {concurrency} at once: {result.seconds:.0f} s", file=sys.stderr)
    report(results, predicted_steps)


if __name__ == "__main__":
    main()
