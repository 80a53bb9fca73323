"""`make race-gpu`, in its form for the CPU rig."""

import json
import re
import subprocess
import sys

import pytest

from harness import ROOT, SOURCE, engines, logs, tiny_models

pytestmark = [pytest.mark.vllm, pytest.mark.v2, pytest.mark.skipif(engines.ON_GPU, reason="there it runs for real")]


def test_it_races_the_suffix_drafter_and_a_forced_drafter(folder):
    model = tiny_models.write(folder / "model", "dense", max_position_embeddings=1024)
    log = logs.write(folder / "log.jsonl", [logs.workload(SOURCE[:160], name) for name in "ab"])
    flags = "--sessions", "1", "2", "--tokens", "400", "--minutes", "30"
    command = [sys.executable, ROOT / "benchmarks/race_gpu.py", log, "--model", model, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert (list(found["vs_suffix"]), list(found["vs_drafter"]), found["failed"]) == (["1", "2"], ["1"], [])
    runs = re.findall(r"1 at once, (\S+): \S+ tokens/s, (\S+) a step", result.stdout)
    a_step = {method: float(tokens) for method, tokens in runs}
    assert a_step["suffix-31-adaptive"] > 1
    assert a_step["agspec"] > 1.5
    assert a_step["drafter"] == pytest.approx(1 + 0.84 + 0.66 + 0.49, abs=0.3)
    assert a_step["agspec+drafter"] > a_step["drafter"]
