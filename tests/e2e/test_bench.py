"""`agspec bench` on real vLLM."""

import json
import signal
import subprocess

import pytest

from harness import BIN, SMOL, eventually, logs, smol_revision

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def bench(folder, model, *flags):
    logs.write(folder / "log.jsonl", [logs.workload()])
    own = "--sessions", "1", "--repeats", "1", "--json", "--html", "page.html"
    result = subprocess.run(
        [BIN / "agspec", "bench", model, "log.jsonl", *own, *flags], cwd=folder, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
    assert b"tokens/s" in result.stderr
    return json.loads(result.stdout)


def test_a_real_model_writes_freely_with_the_users_flags(folder):
    flags = "--max-model-len 512 --dtype float32 --enforce-eager --kv-cache-memory-bytes 268435456 --port 8123"
    flags += f" --revision {smol_revision()}"
    found = bench(folder, SMOL, "--methods", "plain,ngram", *flags.split())
    assert not found["forced"]
    assert f"serve {SMOL} {flags}" in found["command"]
    ours, plain = found["runs"]["1"]["plain"][0]
    assert ours["tokens"] == plain["tokens"] == plain["steps"] >= ours["steps"]
    assert found["vs_ngram"]["1"] > 0
    assert found["command"] in (folder / "page.html").read_text().replace("&#x27;", "'").replace("&quot;", '"')


def test_random_weights_write_the_logged_replies(folder):
    found = bench(folder, "stand-in", "--methods", "plain")
    ours, plain = found["runs"]["1"]["plain"][0]
    assert found["forced"]
    assert ours["tokens"] == plain["steps"] > 1.5 * ours["steps"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_race_leaves_no_process_behind(folder, number):
    import psutil  # It comes with vLLM.

    logs.write(folder / "log.jsonl", [logs.workload()])
    command = [BIN / "agspec", "bench", "stand-in", "log.jsonl", "--sessions", "1", "--methods", "plain"]
    with subprocess.Popen(command, cwd=folder) as process:

        def family():
            return psutil.Process(process.pid).children(recursive=True)

        eventually(lambda: any("agspec_cli.sidecar" in " ".join(each.cmdline()) for each in family()), 120)
        started = family()
        process.send_signal(number)
    assert len(started) >= 3  # Two engines and a sidecar.
    eventually(lambda: not [each for each in started if each.is_running() and each.status() != "zombie"], 60)
