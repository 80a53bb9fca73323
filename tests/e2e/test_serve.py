"""The real mini-swe-agent, over HTTP to `agspec serve`, with the model's replies forced."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest

import stand_in
from agspec_cli.processes import stop
from agspec_core.tokenizer import load_tokenizer, tokenizer_file
from agspec_proto.v1 import engine_pb2
from harness import BIN, ROOT, SMOL, SOURCE, eventually
from harness.sidecars import Stubs

pytestmark = pytest.mark.vllm

# The scaffold shows the model each ' as \u0027, so only the workspace has the file as it must be written.
ORIGINAL = SOURCE.replace('"', "'")
EDITED = ORIGINAL.replace("colon", "colon after its name")
COMMANDS = [
    "cat headers.py",
    f"cat > headers.py <<'EOF'\n{EDITED}EOF",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
]
# Only assistant turns get the end token, so the worker can count them.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% if m.role == 'assistant' %}<|im_end|>{% endif %}\n{% endfor %}<|im_start|>assistant\n"
)
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def children(pid):
    """The descendants of a process that this test started, with their command lines."""
    found = {}
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found |= {child: Path(f"/proc/{child}/cmdline").read_text(), **children(child)}
    return found


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def sidecar_pid(server):
    return next(pid for pid, command in children(server.process.pid).items() if "agspec_cli.sidecar" in command)


@pytest.fixture(scope="module")
def server():
    with tempfile.TemporaryDirectory(prefix="agspec-") as name:
        folder = Path(name)
        model = stand_in.write_model(folder / "model", vocab_size=49152, max_position_embeddings=8192)
        shutil.copy(tokenizer_file(SMOL), model)
        (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
        (model / "chat_template.jinja").write_text(CHAT_TEMPLATE)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        stubs = Stubs(folder)
        flags = f"""
            --socket {stubs.socket} --host 127.0.0.1 --port {port} --served-model-name stand-in
            --load-format dummy --dtype float32 --enforce-eager --kv-cache-memory-bytes {1 << 28}
            --enable-auto-tool-choice --tool-call-parser hermes --worker-cls harness.scripted_worker.ScriptedWorker
        """
        environment = os.environ | {
            "PYTHONPATH": f"{ROOT}/tests:{ROOT}/benchmarks",
            "AGSPEC_STEP_TIMEOUT_MS": "2000",
        }
        process = subprocess.Popen([BIN / "agspec", "serve", model, *flags.split()], env=environment)
        url = f"http://127.0.0.1:{port}"

        def is_ready():
            assert process.poll() is None, "agspec serve ended"
            with contextlib.suppress(urllib.error.URLError, ConnectionError):
                return LOOPBACK.open(f"{url}/health", timeout=10).status == 200

        try:
            eventually(is_ready, timeout_s=400)
            yield SimpleNamespace(process=process, url=url, sidecar=stubs)
        finally:
            stop(process, grace_s=60)


def run_mini(server, folder, socket_path):
    mini = os.environ.get("AGSPEC_TEST_MINI")
    assert mini, "run this through `make test`, which installs mini-swe-agent"
    tokenizer = load_tokenizer(SMOL)
    calls = (json.dumps({"name": "bash", "arguments": {"command": command}}) for command in COMMANDS)
    replies = [tokenizer.encode(f"<tool_call>\n{call}\n</tool_call><|im_end|>").tolist() for call in calls]
    (folder / "script.json").write_text(json.dumps({"replies": replies, "end_token": tokenizer.end_token}))
    (folder / "headers.py").write_text(ORIGINAL)
    arguments = {
        "temperature": 0,
        "max_tokens": 300,
        "extra_body": {"vllm_xargs": {"script": f"{folder}/script.json"}},
    }
    (folder / "forced.yaml").write_text(json.dumps({"model": {"model_kwargs": arguments}}))
    environment = os.environ | {
        "AGSPEC_SOCKET": str(socket_path),
        "HOSTED_VLLM_API_BASE": f"{server.url}/v1",
        "NO_PROXY": "127.0.0.1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_TELEMETRY": "False",
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "MSWEA_GLOBAL_CONFIG_DIR": str(folder),
    }
    flags = "-m hosted_vllm/stand-in -c mini.yaml -c forced.yaml -t edit -y --exit-immediately -o run.json"
    command = [mini, "--model-class", "agspec_adapters.mini.Model", *flags.split()]
    subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, timeout=300, check=True)

    trajectory = (folder / "run.json").read_text()
    assert json.loads(trajectory)["info"]["exit_status"] == "Submitted"
    assert (folder / "headers.py").read_text() == EDITED
    assert "agspec_secret" not in trajectory


def test_mini_swe_agent_gets_accepted_drafts_from_the_file_it_opened(server, folder):
    run_mini(server, folder, server.sidecar.socket)
    assert {tally.role for tally in server.sidecar.status().tallies} == {"main"}
    assert server.sidecar.accepted(engine_pb2.CORPUS_WORKSPACE) >= 20
    eventually(lambda: server.sidecar.status().sessions == 0)


def test_mini_swe_agent_finishes_when_it_cannot_reach_a_sidecar(server, folder):
    before = server.sidecar.accepted(engine_pb2.CORPUS_WORKSPACE)
    run_mini(server, folder, folder / "nobody.sock")
    assert server.sidecar.accepted(engine_pb2.CORPUS_WORKSPACE) == before


def test_a_killed_sidecar_is_replaced_and_the_engine_finds_it(server):
    first = sidecar_pid(server)
    os.kill(first, signal.SIGKILL)
    request = urllib.request.Request(
        f"{server.url}/v1/completions",
        json.dumps({"prompt": SOURCE, "temperature": 0, "max_tokens": 20, "ignore_eos": True}).encode(),
        {"Content-Type": "application/json"},
    )
    assert json.load(LOOPBACK.open(request, timeout=60))["usage"]["completion_tokens"] == 20
    command = [BIN / "agspec-sidecar", "status", "--json", "--socket", server.sidecar.socket]
    eventually(lambda: '"engines": 1' in subprocess.run(command, capture_output=True, text=True).stdout, 60)
    assert sidecar_pid(server) != first


def test_one_signal_stops_everything(server):
    family = children(server.process.pid)
    assert len(family) >= 3
    server.process.terminate()
    assert server.process.wait(120) == 0
    eventually(lambda: not any(map(is_alive, family)))
    assert not server.sidecar.socket.exists()
