"""Replay recorded agent sessions through real vLLM, and time each drafting method on the wall clock."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.table import Table

from agspec_core.loaders import workload
from agspec_core.loaders.records import LogError
from agspec_core.tokenizer import Tokenizer, load_tokenizer
from agspec_core.trajectory import Trajectory, tokenize
from engine_run import METHODS, Job, Recording, Result, run

Results = dict[int, dict[str, Result]]


def choose(trajectories: Sequence[Trajectory], tokenizer: Tokenizer, slots: int, slot_tokens: int) -> list[Recording]:
    """The first sessions, in whole calls, up to `slots * slot_tokens` output tokens.

    No session gets more than one slot's share, or a long one would end the run decoding alone.
    """
    recordings = []
    left = slots * slot_tokens
    for trajectory in trajectories:
        share = min(left, slot_tokens)
        calls = []
        for call in tokenize(trajectory, tokenizer):
            if len(call.output) > share:
                break
            calls.append(call)
            share -= len(call.output)
            left -= len(call.output)
        if calls:
            recordings.append(Recording(trajectory, calls))
        if left < slot_tokens / 2:
            break
    return recordings


def report(results: Results) -> None:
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

    def agspec_over(other: str) -> dict[int, float]:
        return {
            concurrency: round(by_method["agspec"].tokens_per_second / by_method[other].tokens_per_second, 3)
            for concurrency, by_method in results.items()
            if {"agspec", other} <= by_method.keys()
        }

    runs = {key: {method: asdict(result) for method, result in value.items()} for key, value in results.items()}
    print(json.dumps({f"vs_{other}": agspec_over(other) for other in METHODS[:-1]} | {"runs": runs}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="a folder with eval.jsonl.gz, or a workload file")
    parser.add_argument("--sessions", type=int, nargs="+", default=[1, 8], help="how many run at once")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--tokens", type=int, default=5500, help="output tokens for each concurrent session")
    options = parser.parse_args()
    try:
        trajectories = workload.read(
            options.workload / "eval.jsonl.gz" if options.workload.is_dir() else options.workload
        )
    except LogError as error:
        sys.exit(f"error: {error}")

    tokenizer = load_tokenizer("tekken")
    results: Results = {}
    for concurrency in options.sessions:
        recordings = choose(trajectories, tokenizer, concurrency, options.tokens)
        if len(recordings) < concurrency:
            sys.exit(f"error: {concurrency} sessions at once, but only {len(recordings)} fit --tokens")
        for method in options.methods:
            result = run(Job(method, concurrency, recordings))
            results.setdefault(concurrency, {})[method] = result
            print(f"{method}, {concurrency} at once: {result.seconds:.0f} s", file=sys.stderr)
    report(results)


if __name__ == "__main__":
    main()
