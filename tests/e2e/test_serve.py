"""Real clients, over HTTP to `agspec serve`, with the model's replies forced."""

import colorsys
import inspect
import json
import os
import secrets
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from agspec_adapters.vllm.metrics import FOLDER_VARIABLE
from harness import BIN, SOURCE, engines, eventually, free_port, processes, scaffolds, servers
from harness.processes import accepted_from_files, children, is_running, sidecar_pid

pytestmark = pytest.mark.vllm
scripted = pytest.mark.skipif(engines.uses_v2_runner(), reason="replies can be scripted only on the V1 runner")

# The scaffold shows the model each ' as \u0027, so only the workspace has the file as it must be written.
# The sidecar learns a tool call's escapes on another thread, so the file is long enough for that to lag.
ORIGINAL = (SOURCE + inspect.getsource(colorsys.rgb_to_hls)).replace('"', "'")
EDITED = ORIGINAL.replace("colon", "colon after its name")
COMMANDS = [
    "cat headers.py",
    f"cat > headers.py <<'EOF'\n{EDITED}EOF",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
]
MODEL_CLASS = "--model-class", "agspec_adapters.mini.Model"


@pytest.fixture(scope="module")
def server():
    with tempfile.TemporaryDirectory(prefix="agspec-") as name:
        port = free_port()
        inherited = {FOLDER_VARIABLE: f"{name}/the launcher's", "AGSPEC_METRICS": f"127.0.0.1:{port}"}
        with servers.serving(Path(name), "--enable-scale-out", **inherited) as running:
            running.metrics_port = port
            yield running


def run_mini(server, folder, socket_path, commands=COMMANDS, *, wrapped=False):
    server.script([servers.tool_call("bash", {"command": command}) for command in commands])
    (folder / "headers.py").write_text(ORIGINAL)
    (folder / "forced.yaml").write_text(json.dumps({"model": {"model_kwargs": {"temperature": 0, "max_tokens": 600}}}))
    flags = "-m hosted_vllm/stand-in -c mini.yaml -c forced.yaml -t edit -y --exit-immediately -o run.json"
    client = scaffolds.environment_of("mini") / "bin"  # It has only the client's wheel.
    start = [client / "agspec", "wrap", "--", client / "mini"] if wrapped else [client / "mini", *MODEL_CLASS]
    result = scaffolds.run(
        [*start, *flags.split()], folder, socket_path, wrapped=False, HOSTED_VLLM_API_BASE=server.url + "/v1"
    )

    trajectory = (folder / "run.json").read_text()
    assert json.loads(trajectory)["info"]["exit_status"] == "Submitted"
    assert (folder / "headers.py").read_text() == EDITED
    assert "agspec_secret" not in trajectory
    return result.stderr


@scripted
def test_mini_swe_agent_gets_accepted_drafts_from_the_file_it_opened(server, folder):
    run_mini(server, folder, server.sidecar.socket)
    assert {tally.role for tally in server.sidecar.status().tallies} == {"main"}
    assert accepted_from_files(server.metrics_port) >= 100
    eventually(lambda: server.sidecar.status().sessions == 0)


@scripted
def test_with_only_the_models_url_the_client_gets_drafts_from_lines_that_it_never_saw(server, folder):
    before = accepted_from_files(server.metrics_port)
    said = run_mini(
        server, folder, folder / "nobody.sock", ["head -1 headers.py", "sleep 1", *COMMANDS[1:]], wrapped=True
    )
    assert accepted_from_files(server.metrics_port) >= before + 100
    assert "no sidecar answers" not in said
    command = [scaffolds.environment_of("mini") / "bin/agspec", "doctor", "--url", f"{server.url}/v1"]
    assert scaffolds.run(command, folder, folder / "nobody.sock", wrapped=False).stdout.count("ok  ") == 10


PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}}
ASK = [{"role": "user", "content": "Edit headers.py."}]


def chat_api(reply):
    body = {"messages": ASK, "tools": [{"type": "function", "function": {"name": "bash", "parameters": PARAMETERS}}]}
    if reply:
        message = reply["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": ORIGINAL}
        body["messages"] = [*ASK, {"role": "assistant", "tool_calls": message["tool_calls"]}, result]
    return body


def responses_api(reply):
    body = {"input": ASK, "tools": [{"type": "function", "name": "bash", "parameters": PARAMETERS}]}
    if reply:
        call = reply["output"][-1]
        body["input"] = [*ASK, call, {"type": "function_call_output", "call_id": call["call_id"], "output": ORIGINAL}]
    return body


def messages_api(reply):
    body = {"messages": ASK, "tools": [{"name": "bash", "input_schema": PARAMETERS}], "max_tokens": 600}
    if reply:
        result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": ORIGINAL}
        body["messages"] = [
            *ASK,
            {"role": "assistant", "content": reply["content"]},
            {"role": "user", "content": [result]},
        ]
    return body


@scripted
@pytest.mark.parametrize("has_id", [True, False])
@pytest.mark.parametrize(
    ("route", "api", "header"),
    [
        ("chat/completions", chat_api, "X-Session-ID"),
        ("responses", responses_api, "session-id"),
        ("messages", messages_api, "x-claude-code-session-id"),
    ],
)
def test_a_client_without_an_adapter_gets_drafts_from_its_tool_results(server, route, api, header, has_id):
    server.script([servers.tool_call("bash", {"command": command}) for command in COMMANDS])
    headers = {header: secrets.token_hex(16)} if has_id else {}
    before = server.sidecar.status().sessions, accepted_from_files(server.metrics_port)
    first = json.loads(server.post(f"/v1/{route}", api(None), headers))
    streamed = server.post(f"/v1/{route}", api(first) | {"stream": True}, headers)
    assert b"after" in streamed
    assert b"agspec" not in streamed
    eventually(lambda: accepted_from_files(server.metrics_port) >= before[1] + 100)
    assert server.sidecar.status().sessions == before[0] + 1


@scripted
def test_plain_completions_go_on_in_one_session(server):
    server.script(["One.", "Two.", "Three."])
    prompt = SOURCE
    for _ in range(3):
        prompt += json.loads(server.post("/v1/completions", {"prompt": prompt}))["choices"][0]["text"] + "<|im_end|>"
    eventually(lambda: server.sidecar.status().recent_sessions[0].requests == 2)


@scripted
def test_the_other_routes_carry_their_session_too(server):
    server.script(["One."])
    bodies = {
        "/invocations": {"messages": ASK},
        "/v1/chat/completions/batch": {"messages": [ASK, ASK]},
        "/inference/v1/generate": {"token_ids": [5, 6, 7], "sampling_params": {"max_tokens": 4, "temperature": 0}},
    }
    for route, body in bodies.items():
        before = server.sidecar.status()
        server.post(route, body, {"X-Session-ID": secrets.token_hex(16)})
        eventually(lambda before=before: server.sidecar.status().requests > before.requests)
        assert server.sidecar.status().untagged_requests == before.untagged_requests, route


def test_a_reply_is_the_same_with_drafts_and_without(server):
    server.script([])  # Left to its random weights, the model soon repeats itself.
    body, before = {"messages": ASK, "max_tokens": 30, "ignore_eos": True}, server.sidecar.accepted()
    plain = json.loads(server.post("/v1/chat/completions", body, {"X-AgSpec-Off": "1"}))
    assert server.sidecar.accepted() == before
    drafted = json.loads(server.post("/v1/chat/completions", body, {"X-Session-ID": secrets.token_hex(16)}))
    assert drafted["choices"] == plain["choices"]
    assert server.sidecar.accepted() > before


def test_the_doctor_finds_nothing_wrong(server):
    command = [BIN / "agspec", "doctor", "--url", f"{server.url}/v1", "--socket", server.sidecar.socket]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["ok"] * 10, result.stdout
    assert result.returncode == 0


def test_a_killed_sidecar_is_replaced_and_the_engine_finds_it(server):
    first = sidecar_pid(server)
    os.kill(first, signal.SIGKILL)
    reply = server.post("/v1/completions", {"prompt": SOURCE, "max_tokens": 20, "ignore_eos": True})
    assert json.loads(reply)["usage"]["completion_tokens"] == 20
    command = [BIN / "agspec-sidecar", "status", "--json", "--socket", server.sidecar.socket]
    eventually(lambda: '"engines": 1' in subprocess.run(command, capture_output=True, text=True).stdout, 60)
    assert sidecar_pid(server) != first
    assert processes.samples(processes.scrape(server.port))["agspec_plugin_failures_total", "sidecar lost"] >= 1
    assert not (server.log.parent / "the launcher's").exists()


def test_one_signal_stops_everything(server):
    family = children(server.process.pid)
    assert len(family) >= 3
    server.process.terminate()
    assert server.process.wait(120) == 0
    eventually(lambda: not any(map(is_running, family)))
    assert not server.sidecar.socket.exists()
