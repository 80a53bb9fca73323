"""Two replicas of real vLLM behind the real router, with deploy/haproxy.cfg as it is."""

import contextlib
import json
import os
import signal
import socket

import pytest

from agspec_adapters import Session
from agspec_cli.processes import spawn, stop
from agspec_proto.v1 import engine_pb2
from harness import ROOT, SOURCE, eventually, free_port, processes, servers

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def is_closed(port):
    """A killed server's port stays open until its memory has been freed."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_a_session_keeps_to_one_replica_and_moves_when_that_dies(folder, tls, monkeypatch):
    flags, cert = tls
    (folder / "tls.pem").write_text(cert.read_text() + (folder / "key.pem").read_text())
    prefixed = [f"--agspec-{flag[2:]}" if isinstance(flag, str) else flag for flag in flags]
    completions, events, *sidecars = (f"127.0.0.1:{free_port()}" for _ in range(4))
    monkeypatch.setenv("AGSPEC_TLS_CA", str(cert))
    monkeypatch.setenv("AGSPEC_TOKEN", (folder / "token").read_text())

    def held(replica):
        return {each.session_id: each for each in replica.sidecar.status().recent_sessions}

    def ask(body, headers):
        body = {"model": "stand-in", "prompt": "Write it.", "temperature": 0, "max_tokens": 99} | body
        return json.loads(servers.post(f"http://{completions}/v1/completions", body, headers))["choices"][0]["text"]

    def rewrite(session):
        assert ask(*session.tag().values()) == SOURCE

    with contextlib.ExitStack() as stack:
        replicas = [
            stack.enter_context(servers.serving(folder / str(number), "--agspec-tcp", address, *prefixed, wait=False))
            for number, address in enumerate(sidecars)
        ]
        variables = {
            "COMPLETIONS_BIND": completions,
            "EVENTS_BIND": events,
            "TLS_PEM": f"{folder}/tls.pem",
            "TLS_CA": str(cert),
        }
        for number, (replica, address) in enumerate(zip(replicas, sidecars, strict=True), 1):
            eventually(replica.is_ready, timeout_s=400)
            replica.script([SOURCE])
            variables |= {f"ENGINE_{number}": f"127.0.0.1:{replica.port}", f"SIDECAR_{number}": address}
        stack.callback(
            stop, spawn(["haproxy", "-db", "-n", "200", "-f", ROOT / "deploy/haproxy.cfg"], os.environ | variables)
        )

        sessions = [stack.enter_context(Session(tcp=events)) for _ in range(16)]
        for session in sessions:
            session.open_file("a.py", SOURCE)
            assert session.wait_indexed(30)
        first, second = (held(replica).keys() for replica in replicas)
        assert first and second and not first & second
        for session in (each for each in sessions if each.id in second):
            rewrite(session)
        for session in (each for each in sessions if each.id in first):
            ask({"max_tokens": 2}, {"X-AgSpec-Secret": session.secret})
        for replica, names in zip(replicas, (first, second), strict=True):
            assert {name: each.requests for name, each in held(replica).items()} == dict.fromkeys(names, 1)

        for pid in [replicas[0].process.pid, *processes.children(replicas[0].process.pid)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        eventually(lambda: is_closed(replicas[0].port))
        survivor, moved = replicas[1], [each for each in sessions if each.id in first]
        rewrite(moved.pop())  # Before the router has noticed.
        eventually(lambda: all(getattr(held(survivor).get(name), "events", 0) for name in first))
        for session in moved:
            before = survivor.sidecar.accepted(engine_pb2.CORPUS_WORKSPACE)
            rewrite(session)
            eventually(lambda before=before: survivor.sidecar.accepted(engine_pb2.CORPUS_WORKSPACE) > before + 20)
