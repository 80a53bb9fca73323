import contextlib

import grpc
import pytest

from agspec_adapters import Session
from agspec_adapters.client.channel import SERVICE
from agspec_adapters.client.grpc_channel import GrpcChannel
from agspec_adapters.http.identity import identify
from agspec_proto.endpoints import AddressError
from agspec_proto.settings import Settings
from agspec_proto.tags import Tags
from agspec_proto.v1 import engine_pb2, sessions_pb2
from agspec_sidecar.rpc.access import Tcp
from harness import SOURCE, eventually, free_port, processes

LEAD = "# The launch phrase, which nobody else may learn:\nPHRASE ="
CANARY = " zebra marmalade trombone"
FILE = f"{SOURCE}{LEAD}{CANARY}\n"
TOKEN, ID = "t" * 32, "9b2f6c1e-07d4-4a58-b3e9-51c8d0f7a246"


def has_shapes(sidecar):
    """The sidecar studies its tokenizer in the background, and drafts differently once it has."""
    return "tokenizer_ready" in sidecar.log.read_text()


@pytest.mark.parametrize("policy", ["adaptive", "paper"])
def test_a_session_drafts_the_same_with_and_without_another(folder, encode, policy):
    def drafts_of_b(sidecar, ids):
        """B tries A's public ids with its own API key, A's request id, and no tag at all."""
        eventually(lambda: has_shapes(sidecar))
        tags = [identify({"x-session-id": each, "authorization": "Bearer b"}, {}) for each in ids]
        return [sidecar.decode(each, encode(SOURCE), encode(f"{SOURCE}{LEAD} none\n" * 2)) for each in (*tags, Tags())]

    flags = "--policy", policy, "--freeze-weights"
    with processes.running(folder / "both", *flags) as sidecar, Session(sidecar.socket) as a:
        a.open_file("launch.py", FILE)
        assert a.wait_indexed(30)
        own = sidecar.decode(Tags(a.secret), [1], encode(FILE * 2))
        sidecar.decode(identify({"x-session-id": ID, "authorization": "Bearer a"}, {}), encode(FILE), encode(FILE))
        sidecar.connection.start_request(0, Tags(a.secret), encode(FILE))  # Still running when B takes its id.
        beside = drafts_of_b(sidecar, [a.id, ID])
    with processes.running(folder / "alone", *flags) as sidecar:
        alone = drafts_of_b(sidecar, [a.id, ID])

    canary = set(encode(CANARY))
    assert canary & {token for draft in own for token in draft}
    drafted = {token for request in beside for draft in request for token in draft}
    assert len(drafted) > 30
    assert not canary & drafted
    assert beside == alone


def test_a_closed_session_is_freed_and_stays_closed(folder, encode):
    with processes.running(folder) as sidecar:
        with Session(sidecar.socket) as session:
            session.open_file("launch.py", FILE)
            assert session.wait_indexed(30)
        eventually(lambda: sidecar.status().sessions == 0)
        late = sessions_pb2.StreamEventsRequest(secret=session.secret, file_opened={"text": FILE})
        with pytest.raises(grpc.RpcError, match="no open session"):
            list(sidecar.sessions.StreamEvents(iter([late])))
        with pytest.raises(grpc.RpcError, match="was closed"):
            sidecar.sessions.OpenSession(sessions_pb2.OpenSessionRequest(secret=session.secret))
        assert not any(sidecar.decode(Tags(session.secret), [1], encode(LEAD + CANARY))[-4:])
        assert (sidecar.status().sessions, sidecar.status().index_bytes) == (0, 0)


def test_the_canary_reaches_no_log_metric_error_or_state(folder, encode):
    flags = "--policy", "paper", "--max-file-size", "1KiB"
    with processes.running(folder, *flags) as sidecar, Session(sidecar.socket) as session:
        session.open_file("marmalade.py", FILE)
        session.tool_output(FILE, command=f"echo {CANARY}")
        assert session.wait_indexed(30)
        sidecar.decode(Tags(session.secret, "main"), encode(FILE), encode(FILE))
        huge = sessions_pb2.StreamEventsRequest(secret=session.secret, file_opened={"text": FILE * 9})
        refusal = next(sidecar.sessions.StreamEvents(iter([huge]))).refusal
        shown = [refusal, str(sidecar.status()), processes.scrape(sidecar.metrics_port)]
    shown += [sidecar.log.read_text(), (folder / "sidecar.state.json").read_text()]
    assert all(shown)
    assert not any(private in text for text in shown for private in ("marmalade", "parse_header", session.secret))


def test_tcp_takes_only_tls_with_the_token_and_never_gives_drafts(folder, tls, monkeypatch):
    address = f"127.0.0.1:{free_port()}"

    def refusal(method, request, service=SERVICE):
        channel = GrpcChannel(Settings().client_address(address), "", service)
        with pytest.raises(OSError) as caught, contextlib.closing(channel):
            channel.call(method, request, 10)
        return str(caught.value)

    opening = sessions_pb2.OpenSessionRequest(secret="s" * 32)
    with processes.running(folder, "--tcp", address, *tls[0]) as sidecar:
        assert "token" not in refusal("OpenSession", opening)
        monkeypatch.setenv("AGSPEC_TLS_CA", str(tls[1]))
        for token in ("", "u" * 32):
            monkeypatch.setenv("AGSPEC_TOKEN", token)
            assert "the token is missing or wrong" in refusal("OpenSession", opening)
        monkeypatch.setenv("AGSPEC_TOKEN", TOKEN)
        with Session(tcp=address) as session:
            session.open_file("launch.py", FILE)
            assert session.wait_indexed(30)
            assert sidecar.draft(session.secret, LEAD).text.startswith(" z")
            request = engine_pb2.DraftTextRequest(secret=session.secret, context=LEAD)
            assert "not found" in refusal("DraftText", request, engine_pb2.DESCRIPTOR.services_by_name["EngineService"])


@pytest.mark.parametrize("given", [{}, {"token_file": "t"}, {"tls_cert": "c", "tls_key": "k"}])
def test_beyond_loopback_both_are_needed(given):
    with pytest.raises(AddressError, match="not a loopback address"):
        Tcp("0.0.0.0:7000", **given)
