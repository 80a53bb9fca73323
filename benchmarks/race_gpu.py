"""The GPU tests and the race against vLLM's best, within ten minutes of one GPU.

All engines start at once, beside the tests. Each is then timed alone, at each load. Without a GPU the same code runs on
the CPU rig, two engines at a time, where it checks the tokens and its times mean nothing.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import workloads
from agspec_cli.bench import stand_in
from agspec_cli.bench.agents import Job
from agspec_cli.bench.command import find_model
from agspec_cli.bench.methods import POLICIES, Model
from agspec_cli.bench.race import Race, RaceError
from agspec_cli.bench.runs import Entrant, RunError
from agspec_core.offline.replay.forecast import Forecaster
from agspec_core.offline.trajectory import Episode
from agspec_core.text.tokenizer import Caching, load_tokenizer
from agspec_proto.files.text import FileError

ACCEPTANCE = (0.84, 0.66, 0.49)  # The forced drafter has these rates, as in `make bench-drafter`.
TOKENS = {1: 2500, 16: 800, 64: 300}  # Each session writes this many tokens, by the number of sessions at once.
CACHE_TOKENS = 500_000
MAX_LEN = 32_768
START_FRACTION = 0.55  # An engine's start or a test is given up after this fraction of the time.


class Contest(NamedTuple):
    name: str
    ours: str
    rivals: Sequence[str]
    targets: dict[int, float]
    """A target is our speed over the best rival's, by the number of sessions at once."""


CONTESTS = (
    Contest("vs_suffix", "agspec", [f"suffix-{width}-adaptive" for width in (31, 15, 63)], {1: 1.15, 16: 1.15, 64: 1}),
    Contest("vs_drafter", "agspec+drafter", ["drafter"], {1: 1.25}),
)


def crowded(model: Model, folder: Path, max_num_seqs: int) -> Model:
    """Returns the model with a drafter, and with a cache for CACHE_TOKENS of which only one layer is real."""
    is_made_up = model.name in stand_in.MODELS
    source = stand_in.write_model(folder / "model", **stand_in.MODELS[model.name]) if is_made_up else Path(model.name)
    config = json.loads((source / "config.json").read_text())
    token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    arguments = {
        "load_format": "dummy",
        "speculative_config": stand_in.write_drafter(folder / "drafter", source),
        "max_num_seqs": max_num_seqs,
        "max_model_len": min(MAX_LEN, config["max_position_embeddings"]),
        "kv_cache_memory_bytes": CACHE_TOKENS * token_bytes,
        "gpu_memory_utilization": 0.02,  # vLLM only checks that so much is free.
        "enable_extensible_kv_cache": False,
    }
    return replace(model, arguments={**model.arguments, **arguments}, forced=True, crowded=True)


def jobs_of(
    race: Race, contest: Contest, episodes: Sequence[Episode], options: argparse.Namespace, folder: Path
) -> dict[int, list[Job]]:
    """Returns the contest's jobs by load, with AgSpec's job first."""
    jobs: dict[int, list[Job]] = {}
    flags: list[str] = []
    loads = sorted(options.sessions)
    # A contest with one target runs only the lightest load, which keeps the race within its time.
    for sessions in loads if len(contest.targets) > 1 else loads[:1]:
        lab = race.prepare(episodes, sessions, options.tokens or TOKENS.get(sessions)).lab
        flags = flags or race.sidecar_flags(lab, POLICIES[contest.ours], folder)
        job = Job(race.model, contest.ours, sessions, lab.episodes, race.history, flags)
        if contest.ours.endswith("drafter"):
            calls = Forecaster(lab, len(ACCEPTANCE)).proposals(ACCEPTANCE)
            job = replace(job, proposals=[list(itertools.islice(calls, len(each.calls))) for each in lab.episodes])
        rivals = contest.rivals if race.model.gpu else contest.rivals[:1]
        jobs[sessions] = [job, *(replace(job, method=rival, sidecar_flags=()) for rival in rivals)]
    return jobs


class Scoreboard:
    """A scoreboard keeps the time that is left, and the results so far."""

    def __init__(self, minutes: float) -> None:
        self.ratios: dict[str, dict[int, float]] = {}
        self.failed: list[str] = []
        self._started = time.monotonic()
        self._seconds = 60 * minutes

    def left_s(self, fraction: float = 1) -> float:
        return max(0, fraction * self._seconds - (time.monotonic() - self._started))

    def say(self, line: str) -> None:
        print(f"{time.monotonic() - self._started:4.0f} s  {line}", flush=True)

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """Records a RunError instead of raising it, since one failure must not cost the other results."""
        try:
            yield
        except RunError as error:
            self.failed.append(what)
            self.say(f"FAILED {what}: {error}")


def run_tests(board: Scoreboard, folder: Path) -> None:
    """Runs the tests that are marked `gpu`, all at once."""
    pytest = [str(Path(sys.executable).with_name("pytest")), "-q", "-m", "gpu"]
    listed = subprocess.run([*pytest, "--collect-only", "tests/e2e"], capture_output=True, text=True, check=True).stdout
    tests = {}
    for number, name in enumerate(line for line in listed.splitlines() if "::" in line):
        log = folder / f"test-{number}.log"
        with log.open("wb") as file:
            process = subprocess.Popen([*pytest, name], stdout=file, stderr=file, start_new_session=True)
        tests[name] = process, log
    for name, (process, log) in tests.items():
        with board.trying(name):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(board.left_s(START_FRACTION))
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            if process.wait():
                raise RunError(log.read_text(errors="replace")[-2000:] or "out of time")
            board.say(f"passed {name}")


def run_contests(
    board: Scoreboard, contests: Sequence[tuple[Contest, dict[int, list[Job]]]], tests_in: Path | None
) -> None:
    largest = {job.method: job for _, loads in contests for _, jobs in sorted(loads.items()) for job in jobs}
    with contextlib.ExitStack() as stack:
        entrants = {name: stack.enter_context(contextlib.closing(Entrant(job))) for name, job in largest.items()}
        if tests_in:
            run_tests(board, tests_in)
        started = []
        ready = []
        for name, entrant in entrants.items():
            with board.trying(f"starting {name}"):
                entrant.wait(board.left_s(START_FRACTION))
                started.append(name)
        for name in started:
            with board.trying(f"warming up {name}"):
                entrants[name].call("warm_up", timeout_s=board.left_s())
                ready.append(name)
        # The lightest loads run first, as they are the quickest.
        heats = [(sessions, contest, jobs) for contest, loads in contests for sessions, jobs in loads.items()]
        for sessions, contest, jobs in sorted(heats, key=lambda heat: heat[0]):
            speeds = {}
            for job in (job for job in jobs if job.method in ready):
                with board.trying(f"{job.method} with {sessions} at once"):
                    result = entrants[job.method].call("play", job, timeout_s=board.left_s())
                    speeds[job.method] = result.tokens_per_second
                    figures = f"{result.tokens_per_second:.1f} tokens/s, {result.tokens / result.steps:.2f} a step"
                    board.say(f"{sessions} at once, {job.method}: {figures} {result.failures or ''}")
            ours = speeds.pop(contest.ours, 0)
            if ours and speeds:
                ratio = round(ours / max(speeds.values()), 3)
                board.ratios.setdefault(contest.name, {})[sessions] = ratio
                target = contest.targets.get(sessions, "none")
                board.say(f"{sessions} at once, {contest.name}: {ratio}x, target {target}")


def race(options: argparse.Namespace, folder: Path) -> Scoreboard:
    board = Scoreboard(options.minutes)
    model = crowded(find_model(options.model), folder, max(options.sessions))
    tokenizer = Caching(load_tokenizer("tekken" if model.name in stand_in.MODELS else model.name))
    episodes, history = workloads.pooled(options.workload, tokenizer)
    race = Race(model, tokenizer, history, (), board.say)
    contests = [(contest, jobs_of(race, contest, episodes, options, folder)) for contest in CONTESTS]
    for together in [contests] if model.gpu else [[contest] for contest in contests]:
        run_contests(board, together, folder if model.gpu else None)
    print(json.dumps({"model": model.name, "device": model.gpu or "cpu", **board.ratios, "failed": board.failed}))
    return board


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, nargs="+", help="a folder with eval.jsonl.gz, or a workload file")
    parser.add_argument("--model", default="24b", help="24b, 30b-a3b, or a folder with a configuration and a tokenizer")
    parser.add_argument("--sessions", type=int, nargs="+", default=list(TOKENS), help="how many run at once")
    parser.add_argument("--tokens", type=int, help="output tokens for each session")
    parser.add_argument("--minutes", type=float, default=9.5, help="after which it gives up what is left")
    with tempfile.TemporaryDirectory(prefix="agspec-") as folder:
        try:
            sys.exit(bool(race(parser.parse_args(), Path(folder)).failed))
        except (FileError, RaceError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
