"""Replay reads what a real server wrote: vLLM's own log, and AgSpec's record."""

import inspect
import json
import subprocess
import textwrap

import pytest

from agspec_core.offline import logs
from harness import BIN, SOURCE, engines, eventually, servers

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.slow,
    pytest.mark.skipif(engines.uses_v2_runner(), reason="replies can be scripted only on the V1 runner"),
]
REPLIES = ['It\'s "done".', SOURCE.strip(), "Anything else?"]


def test_each_reply_is_found_once(folder):
    flags = "--enable-log-requests", "--enable-log-outputs", "--agspec-record", folder / "record"
    with servers.serving(folder, *flags, VLLM_LOGGING_LEVEL="DEBUG") as server:
        server.script(REPLIES)
        messages = []
        for number, reply in enumerate(REPLIES):
            messages.append({"role": "user", "content": json.dumps({"turn": number})})
            server.post("/v1/chat/completions", {"messages": messages, "stream": number == 1})
            messages.append({"role": "assistant", "content": reply})
        eventually(lambda: sum(path.read_text().count("\n") for path in (folder / "record").iterdir()) == len(REPLIES))
    for source in (server.log, folder / "record"):
        (trajectory,) = logs.load([source], pytest.fail)
        assert [call.output for call in trajectory.calls] == REPLIES, source


def test_replay_of_a_record_takes_the_steps_that_the_server_took(folder):
    code = inspect.getsource(textwrap.TextWrapper)[:6000]
    opened, predicted = code[:3000], code[3000:]
    replies = ["Let me think about which part needs a change.", opened[900:2400], predicted.replace("width", "limit")]
    flags = "--agspec-record", folder / "record", "--agspec-cost", "light", "--agspec-cap", "64"
    with servers.serving(folder, *flags) as server:
        server.script(replies)
        messages = []
        for reply, text, prediction in zip(replies, ["Tidy it.", opened, "Go on."], ["", "", predicted], strict=True):
            messages.append({"role": "user", "content": text})
            more = {"prediction": {"type": "content", "content": prediction}} if prediction else {}
            server.post("/v1/chat/completions", {"messages": messages} | more)
            messages.append({"role": "assistant", "content": reply})
        eventually(lambda: sum(path.read_text().count("\n") for path in (folder / "record").iterdir()) == len(replies))
        served = server.sidecar.status().tokens_per_step
    command = [BIN / "agspec", "replay", folder / "record", "--policy", "adaptive", "--cost", "light", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    figures = json.loads(result.stdout)
    print(f"tokens a step: {served:.2f} served, {figures['tokens'] / figures['steps']:.2f} replayed")
    assert figures["tokens"] / figures["steps"] == pytest.approx(served, rel=0.1)
    assert "stands in" not in result.stderr
