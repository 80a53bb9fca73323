import contextlib
import random
import resource
import socket
from dataclasses import replace

import grpc
import pytest

from agspec_adapters import Session
from agspec_core.policies import adaptive
from agspec_proto import endpoints
from agspec_proto.settings import Settings
from agspec_proto.tags import Tags
from agspec_proto.v1 import engine_pb2, sessions_pb2
from agspec_sidecar.store.limits import LimitError, Limits
from agspec_sidecar.store.sessions import Key, Sessions
from harness import SOURCE, eventually, processes

MIB = 1 << 20


def secret(number):
    return f"{number:032}"


def noise(count, seed=0):
    return random.Random(seed).choices(range(49_000), k=count)


def copies(sidecar, tags, prompt, start=-60):
    """Whether a request that repeats a part of its prompt gets drafts."""
    return len(sidecar.decode(tags, prompt, prompt[start:][:40])) < 25


def open_session(sidecar, number):
    sidecar.sessions.OpenSession(sessions_pb2.OpenSessionRequest(secret=secret(number)), timeout=10)


def test_the_defaults_take_a_million_token_session_and_a_thousand_others(folder):
    with processes.running(folder) as sidecar:
        assert copies(sidecar, Tags(secret(0)), noise(1_000_000), start=0)
        for number in range(1, 1001):
            sidecar.connection.start_request(number, Tags(secret(number)), noise(100, number))
        status = sidecar.status()
        assert (status.sessions, dict(status.evictions)) == (1001, {})
        assert status.indexed_tokens > 1_100_000


@contextlib.contextmanager
def open_files_limited_to(count):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_over_a_thousand_adapters_connect_under_the_usual_limit_on_open_files(folder):
    with contextlib.ExitStack() as stack:
        with open_files_limited_to(1024):
            sidecar = stack.enter_context(processes.running(folder))
        stack.enter_context(open_files_limited_to(4096))
        for _ in range(1100):
            session = stack.enter_context(Session(sidecar.socket))
            session.open_file("a.py", SOURCE)
            assert session.wait_indexed(30)
        assert sidecar.status().sessions == 1100


def test_a_sidecar_that_ran_out_of_open_files_recovers(folder):
    with processes.running(folder, "--idle-seconds", "1") as sidecar, socket.socket(socket.AF_UNIX) as engine:
        limits = resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE, (0, limits[1]))
        engine.connect(f"{sidecar.engine_socket}.lane")
        eventually(lambda: all(event in sidecar.log.read_text() for event in ("lane_not_accepting", "chores_failed")))
        resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE, limits)
        sidecar.connection.close()
        sidecar.connect()
        assert copies(sidecar, Tags(secret(0)), noise(1000))


def test_idle_sessions_give_way_and_the_process_keeps_to_its_budget(folder):
    with processes.running(folder, "--max-memory", "256MiB") as sidecar:
        for number in range(120):
            assert copies(sidecar, Tags(secret(number)), noise(60_000, number))
        status = sidecar.status()
        assert status.evictions["memory"] > 0
        assert status.resident_bytes < 1.2 * 256 * MIB
        assert status.recent_sessions[0].indexed_tokens > 0
        assert status.recent_sessions[-1].indexed_tokens == 0
        assert copies(sidecar, Tags(secret(0)), noise(60_000))


def test_sessions_that_were_used_once_give_up_their_memory_before_an_older_one(folder):
    with processes.running(folder, "--max-memory", "256MiB") as sidecar:
        for number in (0, 0, *range(1, 120)):
            assert copies(sidecar, Tags(secret(number)), noise(60_000, number))
        *_, used_once, lasting = sidecar.status().recent_sessions
        assert (used_once.indexed_tokens, lasting.requests) == (0, 2)
        assert lasting.indexed_tokens >= 60_000


def test_a_session_that_was_used_once_gives_up_its_place_at_once():
    sessions = Sessions(adaptive.INDEX, limits=replace(Limits.of(Settings()), sessions=2))
    for number in (0, 0, 1, 2):
        sessions.admit_request(Key(secret(number), ""), "", 1)
    assert [bool(sessions.peek(secret(number))) for number in range(3)] == [True, False, True]


def test_a_session_that_outgrows_its_budget_starts_afresh_and_the_others_carry_on(folder):
    with processes.running(folder, "--max-session-memory", "1MiB") as sidecar, Session(sidecar.socket) as other:
        other.open_file("a.py", SOURCE)
        for call in range(10):
            assert copies(sidecar, Tags(secret(0)), noise(50_000, call))
        with Session(sidecar.socket) as greedy:
            greedy.open_file("b.py", SOURCE * 1000)
            assert greedy.wait_indexed(30)
            assert greedy.failures == {"event refused": 1}
        status = sidecar.status()
        assert max(session.index_bytes for session in status.recent_sessions) < 2 * MIB
        assert (status.evictions["session size"] > 1, status.refused_events) == (True, 1)
        assert sidecar.draft(other.secret, "def parse_header").text


def test_past_the_session_limit_requests_still_get_drafts(folder):
    with processes.running(folder, "--max-sessions", "2") as sidecar:
        for number in (0, 1, 1):
            open_session(sidecar, number)
        with pytest.raises(grpc.RpcError, match="raise --max-sessions") as caught:
            open_session(sidecar, 2)
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert copies(sidecar, Tags(secret(2)), noise(100))
        assert sidecar.status().sessions == 2


def test_a_quiet_session_gives_up_its_place():
    now = 0.0
    sessions = Sessions(adaptive.INDEX, lambda: now, replace(Limits.of(Settings()), sessions=1))
    sessions.open(Key(secret(0)))
    with pytest.raises(LimitError):
        sessions.open(Key(secret(1)))
    now = 301.0
    sessions.open(Key(secret(1)))
    assert (sessions.find(Key(secret(0))), sessions.counts.evictions) == (None, {"session count": 1})


def test_an_idle_session_expires(folder):
    with processes.running(folder, "--idle-seconds", "1") as sidecar:
        open_session(sidecar, 0)
        eventually(lambda: sidecar.status().evictions["idle"])
        assert sidecar.status().sessions == 0


def test_messages_roles_and_engines_are_bounded(folder):
    with processes.running(folder) as sidecar:
        target = endpoints.grpc_target(sidecar.socket)
        with grpc.insecure_channel(target) as unbounded, pytest.raises(grpc.RpcError) as caught:
            unbounded.unary_unary("/agspec.v1.SessionService/OpenSession")(bytes(endpoints.MAX_MESSAGE_BYTES + 1))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        engine = sidecar.engine
        for number in range(300):
            sidecar.decode(Tags(role=f"{number}" * 99), [1], [2])
            engine.RegisterEngine(engine_pb2.RegisterEngineRequest())
        status = sidecar.status()
        assert (len(status.tallies), status.engines) == (257, 257)
        assert max(len(tally.role) for tally in status.tallies) == 64
