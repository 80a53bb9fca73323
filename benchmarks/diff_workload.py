"""A constructed workload that writes plain unified diffs: the changes between two releases of a package.

No model wrote it. Each changed file is a session that is shown the old file, and then writes the real
change in up to five turns, with no prose around it.
"""

import difflib
import math
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from agspec_core.offline.trajectory import Call, Input, Trajectory
from agspec_core.text.views import File

PACKAGE = "click"
OLD = "8.0.0"
NEW = "8.1.7"
TURNS = 5


def sources(version: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", *download, f"{PACKAGE}=={version}"], check=True)
        with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
            return {name: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".py")}


def session(path: str, old: str, new: str) -> Trajectory:
    diff = "".join(difflib.unified_diff(old.splitlines(keepends=True), new.splitlines(keepends=True)))
    hunks = re.split(r"^(?=@@ )", diff, flags=re.MULTILINE)[1:]
    size = math.ceil(len(hunks) / TURNS)
    calls = []
    for start in range(0, len(hunks), size):
        request = "Go on." if start else f"Here is {path}:\n{old}\nUpdate it. Answer with a unified diff."
        output = f"--- a/{path}\n+++ b/{path}\n{''.join(hunks[start : start + size])}"
        calls.append(
            Call("coder", (Input(request),), output, files=() if start else (File(path, old),), fresh=not start)
        )
    return Trajectory(path, "", "json", tuple(calls))


def trajectories() -> list[Trajectory]:
    old = sources(OLD)
    new = sources(NEW)
    return [session(path, old[path], new[path]) for path in sorted(old) if new.get(path, old[path]) != old[path]]
