"""Build the six workloads from clones of the public sources in docs/benchmarks.md. It downloads nothing."""

import argparse
import gzip
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from agspec_core.offline import logs
from agspec_core.offline.logs import atif, workload
from agspec_core.offline.trajectory import Input, Trajectory
from agspec_proto.errors import UserError
from agspec_proto.files.storage import prepare, replacing

TERMINUS_REPLIES = range(10, 101)  # Among the longer runs is a loop, which would flatter every policy.
# A role is recognised by the start of its prompt.
ROLES = {"你是一个编程任务的planner": "planner", "你的团队": "executor", "你(verifier)": "verifier"}


@dataclass(frozen=True)
class Source:
    repository: str
    commit: str
    ref: str
    """GitHub has the commit under this ref."""


@dataclass(frozen=True)
class Recipe:
    source: Source
    pattern: str
    """The pattern matches the paths of the logs, and its group is the task."""
    files: int
    """This many matching logs are under `max_bytes`. A clone with fewer would silently give another sample."""
    sessions: int
    """At most this many sessions are kept, which bounds the benchmarks' time."""
    read: Callable[[Path], Trajectory | None]
    """The reader returns None for a log that does not belong to the workload."""
    max_bytes: int = 4 << 20


def read_log(path: Path) -> Trajectory | None:
    try:
        return logs.read(path)[0]
    except logs.UnknownFormatError:  # ChatDev's earliest logs have another form.
        return None


def read_run(path: Path) -> Trajectory:
    """Returns a run from `VIEWER`, which keeps the steps of the agent log format ATIF under names of its own."""
    steps = [
        {
            "source": step["role"],
            "message": step["text"],
            "reasoning_content": step["reasoning"],
            "tool_calls": [
                {"function_name": each["name"], "arguments": each["args"]} for each in step["toolCalls"] or ()
            ],
            "observation": {"results": [{"content": step["observation"]}] if step["observation"] else []},
            "metrics": step["tokens"],
        }
        for step in json.loads(path.read_bytes())["steps"]
    ]
    return atif.parse({"steps": steps}, path.name)[0]


def read_terminus(path: Path) -> Trajectory | None:
    run = read_run(path)
    return run if len(run.calls) in TERMINUS_REPLIES and _calls_tool(run, "bash_command") else None


def read_codex(path: Path) -> Trajectory | None:
    run = read_run(path)
    return (
        run
        if _calls_tool(run, "exec_command") and any("*** Begin Patch" in run.written(c) for c in run.calls)
        else None
    )


def _calls_tool(run: Trajectory, name: str) -> bool:
    return any(each.name == name for call in run.calls for each in call.tool_calls)


def read_team(path: Path) -> Trajectory:
    """Returns a team's run with its roles, which the log does not name.

    Each role starts with a prompt, and a reply without tool calls is a report to the planner.
    """
    run = read_run(path)
    role = ""
    calls = list(run.calls)
    for number, call in enumerate(calls):
        prompt = next((item.text for item in call.inputs if item.text.startswith(tuple(ROLES))), None)
        if prompt:
            role = next(name for start, name in ROLES.items() if prompt.startswith(start))
        elif role != "planner" and not calls[number - 1].tool_calls:
            role = "planner"
            call = replace(call, inputs=(Input(calls[number - 1].output), *call.inputs))
        calls[number] = replace(call, role=role, fresh=bool(prompt))
    return replace(run, calls=tuple(calls))


SWE = Source("Renox134/SWE-agent-benchmark", "d06de0f01b3ca66b67623ee50c906a5ae69d562b", "main")
MINI = Source("SWE-agent/mini-swe-agent", "ec0e8e849fea5b1619deb1753007201000904672", "pull/816/head")
VIEWER = Source("Slimshilin/ATIF-trajectory-viewer", "df40f5ba17c3303ab63bbd420dc2e0a26c7c3a48", "main")
CHATDEV = Source("OpenBMB/ChatDev", "31fd994416a251ecdeb1f0a73c329271743bfb56", "chatdev1.0")
# Questions and puzzles are left out. So are the last two, which would move AgSpec's training tasks into the eval part.
_LEFT_OUT = "aalcr|arcagi|deepsynth|gaia|gpqa|hle|labbench|omnimath|seal0|widesearch|cybergym|swebenchpro"
_CODING_RUN = rf"public/runs/(hi-(?!{_LEFT_OUT})\w+-\w+-\w+)-.*\.json"
RECIPES = {
    "swe-agent": Recipe(SWE, r"tasks/openrouter_qwen_qwen3-coder/(.+)/.*\.traj", 35, 28, read_log),
    "mini-swe": Recipe(MINI, r"output/deepseek_chat_(?:dev|test_1-100)/(.+)/.*\.traj\.json", 122, 50, read_log),
    "terminal": Recipe(VIEWER, _CODING_RUN, 452, 19, read_terminus),
    "codex-patch": Recipe(VIEWER, _CODING_RUN, 452, 10, read_codex),
    "planner-executor": Recipe(VIEWER, r"public/runs/(tb-.*-judy-.*)\.json", 10, 7, read_team),
    "chatdev": Recipe(CHATDEV, r"WareHouse/([^/]+)/[^/]+\.log", 48, 30, read_log, max_bytes=700_000),
}


def git(clone: Path, *arguments: str, stdin: str = "") -> bytes:
    # A partial clone would fetch what it lacks. The second variable stops that before git 2.44.
    offline = os.environ | {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}
    done = subprocess.run(["git", "-C", clone, *arguments], input=stdin.encode(), capture_output=True, env=offline)
    if done.returncode:
        raise UserError(f"{clone}: git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def clone_of(source: Source, clones: Path) -> Path:
    clone = clones / source.repository.partition("/")[2]
    if not clone.is_dir():
        raise UserError(f"{clone} is missing; run: git clone https://github.com/{source.repository} {clone}")
    if b"missing" in git(clone, "cat-file", "--batch-check", stdin=source.commit):
        raise UserError(f"{clone} lacks the commit {source.commit}; run: git -C {clone} fetch origin {source.ref}")
    return clone


def listed(recipe: Recipe, clone: Path) -> list[tuple[str, str]]:
    """Returns the task and the path of each log, sorted by path."""
    paths = git(clone, "ls-tree", "-rz", "--name-only", recipe.source.commit).decode().split("\0")
    matches = list(filter(None, map(re.compile(recipe.pattern).fullmatch, sorted(paths))))
    names = "".join(f"{recipe.source.commit}:{match[0]}\n" for match in matches)
    sizes = git(clone, "cat-file", "--batch-check=%(objectsize)", stdin=names).splitlines()
    found = [
        (re.sub(r"\s+", "_", match[1]), match[0])
        for match, size in zip(matches, sizes, strict=True)
        if size.isdigit() and int(size) < recipe.max_bytes
    ]
    if len(found) != recipe.files:
        raise UserError(f"{clone} has {len(found)} of a workload's {recipe.files} logs; clone it without --filter")
    return found


def sessions(recipe: Recipe, clone: Path, found: list[tuple[str, str]]) -> list[Trajectory]:
    """Returns, for each task, the first of its logs that belongs to the workload."""
    by_task: dict[str, Trajectory] = {}
    with tempfile.TemporaryDirectory() as folder:
        for task, path in found:
            if task not in by_task:
                copy = Path(folder, Path(path).name)
                copy.write_bytes(git(clone, "cat-file", "blob", f"{recipe.source.commit}:{path}"))
                if session := recipe.read(copy):
                    by_task[task] = replace(session, id=task)
                copy.unlink()
    return list(by_task.values())


def split(found: list[Trajectory], most: int) -> dict[str, list[Trajectory]]:
    """Returns the parts to train on (history) and to measure (eval). `most` limits them, but moves no task across."""
    ordered = sorted(found, key=lambda each: hashlib.md5(each.id.encode(), usedforsecurity=False).digest())
    third = len(ordered) // 3
    return {"history": ordered[:third][: most // 3], "eval": ordered[third:][: most - most // 3]}


def convert(recipes: dict[str, Recipe], clones: Path, output: Path) -> None:
    # Every clone is checked before anything is written.
    checked = {}
    for name, recipe in recipes.items():
        clone = clone_of(recipe.source, clones)
        checked[name] = clone, listed(recipe, clone)
    for name, recipe in recipes.items():
        found = sessions(recipe, *checked[name])
        for part, kept in split(found, recipe.sessions).items():
            lines = "".join(json.dumps(workload.entry_of(each)) + "\n" for each in kept)
            path = output / name / f"{part}.jsonl.gz"
            prepare(path)
            with replacing(path) as file:
                file.write(gzip.compress(lines.encode(), compresslevel=6, mtime=0))
            print(f"{path}: {len(kept)} of {len(found)} tasks, {sum(len(each.calls) for each in kept):,} calls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path, help="a folder that holds the four clones, under their own names")
    parser.add_argument("output", type=Path, help="gets a folder for each workload")
    options = parser.parse_args()
    try:
        convert(RECIPES, options.clones, options.output)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
