"""One real server, whose sidecar and engine fail in turn."""

import contextlib
import json
import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from agspec_adapters import Session
from agspec_proto.v1 import engine_pb2
from harness import SOURCE, eventually, servers
from harness.processes import sidecar_pid

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

CLIENTS = 4


@pytest.fixture(scope="module")
def server():
    with tempfile.TemporaryDirectory(prefix="agspec-") as name:
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"ipc://{name}/kv"}
        with servers.serving(
            Path(name), "--kv-events-config", json.dumps(events), AGSPEC_STEP_TIMEOUT_MS="200"
        ) as running:
            running.events = events["endpoint"]
            running.script([SOURCE])
            yield running


def complete(server, session, **more):
    tagged = session.tag()
    tagged["extra_body"]["vllm_xargs"] |= more
    reply = server.post(
        "/v1/completions", {"prompt": "Write.", "max_tokens": 99} | tagged["extra_body"], tagged["extra_headers"]
    )
    return json.loads(reply)["choices"][0]["text"]


@contextlib.contextmanager
def load(server):
    """Yields the replies so far. Any failure or wrong reply fails the test."""
    done, replies = threading.Event(), []

    def agent():
        with Session(server.sidecar.socket) as session:
            session.open_file("a.py", SOURCE)
            while not done.is_set():
                replies.append(complete(server, session))

    with ThreadPoolExecutor(CLIENTS) as pool:
        agents = [pool.submit(agent) for _ in range(CLIENTS)]
        try:
            eventually(lambda: len(replies) > CLIENTS, timeout_s=60)
            yield replies
        finally:
            done.set()
        for each in agents:
            each.result()
    assert set(replies) == {SOURCE}


def test_a_killed_sidecar_fails_no_request_and_drafts_are_back_in_two_seconds(server):
    def has_files():
        with contextlib.suppress(grpc.RpcError):
            return server.sidecar.accepted(engine_pb2.CORPUS_WORKSPACE)

    def new_sidecar():
        with contextlib.suppress(StopIteration):
            return sidecar_pid(server) != old

    with load(server):
        old = sidecar_pid(server)
        os.kill(old, signal.SIGKILL)
        eventually(new_sidecar)
        started = time.monotonic()
        eventually(lambda: "listening" in server.log.read_text().rpartition("restarting it")[2])
        listening = time.monotonic()
        eventually(has_files)
        back = time.monotonic()
        print(f"drafts were back {back - started:.2f} s after its start, {back - listening:.2f} s after it listened")
        assert back - listening < 2


def test_a_frozen_sidecar_costs_one_time_out(server):
    with load(server) as replies:
        pid, late = sidecar_pid(server), server.sidecar.status().late_steps
        os.kill(pid, signal.SIGSTOP)
        try:
            count = len(replies)
            eventually(lambda: len(replies) > count + 2 * CLIENTS, timeout_s=60)  # Some hundred steps.
        finally:
            os.kill(pid, signal.SIGCONT)
        accepted = server.sidecar.accepted()
        eventually(lambda: server.sidecar.accepted() > accepted + 200)
        assert server.sidecar.status().late_steps - late <= 1


def test_one_request_can_do_without_drafts(server):
    with Session(server.sidecar.socket) as session:
        session.open_file("a.py", SOURCE)
        eventually(lambda: server.sidecar.status().running_requests == 0)
        before = server.sidecar.status().requests, server.sidecar.accepted()
        assert complete(server, session, agspec_off=1) == SOURCE
        assert (server.sidecar.status().requests, server.sidecar.accepted()) == before


def test_kv_cache_events_and_logs_hold_neither_a_secret_nor_a_drafted_canary(server, encode):
    import msgspec  # Both come with vLLM, which the quick tests do without.
    import zmq

    canary = " zebra marmalade trombone"
    with zmq.Context() as context, context.socket(zmq.SUB) as events, Session(server.sidecar.socket) as session:
        events.subscribe(b"")
        events.connect(server.events)
        session.open_file("a.py", SOURCE.replace(" ValueError", canary))
        assert session.wait_indexed(30)
        assert sidecar_drafts(server, session, canary)
        heard = []
        for number in range(6):
            tagged = session.tag()
            body = {"prompt": f"{number} " * 100, "max_tokens": 99} | tagged["extra_body"]
            server.post("/v1/completions", body, tagged["extra_headers"])
        while events.poll(500):
            heard.append(msgspec.msgpack.decode(events.recv_multipart()[-1]))
    assert "BlockStored" in str(heard)
    assert session.secret not in str(heard) + server.log.read_text()
    assert str(encode(canary)[:3])[1:-1] not in str(heard)
    assert "marmalade" not in server.log.read_text()


def sidecar_drafts(server, session, text):
    return server.sidecar.draft(session.secret, SOURCE.partition(" ValueError")[0]).text.startswith(text[:3])


def test_tool_call_arguments_stream_whole_though_they_come_many_tokens_at_a_time(server):
    arguments = {"path": "a.py", "text": SOURCE, "count": 12, "force": True}
    server.script([servers.tool_call("write", arguments)])
    tools = [{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}]
    body = {
        "messages": [{"role": "user", "content": servers.tool_call("write", arguments)}],
        "tools": tools,
        "stream": True,
    }
    pieces = {}
    for off in ("1", "0"):
        lines = server.post("/v1/chat/completions", body, {"X-AgSpec-Off": off}).splitlines()
        deltas = [json.loads(line[5:])["choices"][0]["delta"] for line in lines if line.startswith(b"data: {")]
        calls = [call["function"] for delta in deltas for call in delta.get("tool_calls") or ()]
        assert [call["name"] for call in calls if call.get("name")] == ["write"]
        pieces[off] = [call.get("arguments") or "" for call in calls]
    assert json.loads("".join(pieces["0"])) == json.loads("".join(pieces["1"])) == arguments
    assert 2 * len(pieces["0"]) < len(pieces["1"])
