import json
import secrets
import textwrap
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from agspec_adapters import Session
from agspec_core import _native
from agspec_core.text.tokenizer import tokenizer_file
from agspec_proto import endpoints, tags
from agspec_proto.settings import Settings
from agspec_proto.v1 import engine_pb2, engine_pb2_grpc, sessions_pb2_grpc
from agspec_proto.v1 import sessions_pb2 as pb
from agspec_sidecar.rpc.access import Tcp
from agspec_sidecar.store import sessions
from agspec_sidecar.store.limits import Limits
from harness import SMOL, SOURCE, about, eventually, free_port
from harness.sidecars import in_process

SECRET, OTHER = "a" * 32, "b" * 32


def send(sidecar, *events, secret=SECRET):
    requests = (pb.StreamEventsRequest(secret=secret, **event) for event in events)
    return [response.refusal for response in sidecar.sessions.StreamEvents(requests, timeout=30)]


def opened(text, path="a.py"):
    return {"file_opened": pb.FileOpened(path=path, text=text)}


def open_session(sidecar, secret=SECRET, **formats):
    return sidecar.sessions.OpenSession(pb.OpenSessionRequest(secret=secret, **formats))


def code_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code()


def test_opens_edits_and_tool_outputs_are_drafted_from(sidecar, tokenizer):
    assert open_session(sidecar).session_id == tags.session_id(SECRET)
    edited = {"file_edited": pb.FileEdited(path="a.py", text=about("colour") + " blue")}
    output = {"tool_output": pb.ToolOutput(text=about("test") + " failed")}
    assert send(sidecar, opened(about("colour") + " red"), edited, output) == ["", "", ""]

    draft = sidecar.draft(SECRET, about("colour"))
    assert (draft.text, draft.match_len, draft.corpus) == (
        " blue",
        len(tokenizer.encode(about("colour"))),
        engine_pb2.CORPUS_WORKSPACE,
    )
    draft = sidecar.draft(SECRET, about("test"))
    assert (draft.text, draft.corpus) == (" failed", engine_pb2.CORPUS_SESSION)


def test_a_copy_in_another_spelling_is_respelled_while_it_is_written(sidecar, tokenizer):
    start, _, rest = json.dumps(textwrap.indent(SOURCE, "-")).partition(" ValueError")

    def last_answer():
        secret = secrets.token_hex(16)
        open_session(sidecar, secret)
        send(sidecar, opened(SOURCE), secret=secret)
        engine_id = sidecar.engine.RegisterEngine(engine_pb2.RegisterEngineRequest()).engine_id
        sidecar.engine.StartRequest(engine_pb2.StartRequestRequest(engine_id=engine_id, request_id=1, secret=secret))
        row = {"request_ids": [1], "token_counts": [1], "verified_lens": [0], "max_draft_lens": [64], "finished": [0]}
        steps = (
            engine_pb2.StepRequest(engine_id=engine_id, offsets=[offset], tokens=[token], **row)
            for offset, token in enumerate(tokenizer.encode(start))
        )
        return list(sidecar.engine.Step(steps))[-1]

    # The sidecar studies its tokenizer in the background, and knows no words until then.
    answer = eventually(lambda: (each := last_answer()).forms == [engine_pb2.FORM_RESPELLED] and each)
    assert tokenizer.decode(answer.tokens).startswith(" ValueError" + rest.partition("strip")[0])


def test_one_session_never_drafts_anothers_text(sidecar):
    open_session(sidecar)
    open_session(sidecar, OTHER)
    send(sidecar, opened(SOURCE))
    assert sidecar.draft(SECRET, "def parse_header").text
    assert sidecar.draft(OTHER, "def parse_header").text == ""


def test_a_closed_session_is_freed_and_stays_closed(sidecar):
    open_session(sidecar)
    send(sidecar, opened(SOURCE))
    for _ in range(2):
        sidecar.sessions.CloseSession(pb.CloseSessionRequest(secret=SECRET))
    assert code_of(lambda: send(sidecar, opened(SOURCE))) == grpc.StatusCode.NOT_FOUND
    assert code_of(lambda: open_session(sidecar)) == grpc.StatusCode.FAILED_PRECONDITION
    assert code_of(lambda: sidecar.draft(SECRET, "def")) == grpc.StatusCode.NOT_FOUND
    assert sidecar.status().sessions == 0


def test_a_guessable_secret_is_refused(sidecar):
    assert code_of(lambda: open_session(sidecar, "task-1")) == grpc.StatusCode.INVALID_ARGUMENT


def test_a_refused_event_names_the_cause_and_the_stream_goes_on(folder, tokenizer):
    with in_process(folder, tokenizer, limits=replace(Limits.of(Settings()), session_bytes=4000)) as sidecar:
        check_refusals(sidecar)


def check_refusals(sidecar):
    open_session(sidecar)
    huge = opened("x" * (endpoints.MAX_EVENT_CHARS + 1))
    too_large, empty, over_budget, fine = send(sidecar, huge, {}, opened(SOURCE), opened(about("x") + " two"))
    assert "the event has" in too_large
    assert "no event" in empty
    assert "does not fit the session's limit" in over_budget
    assert (fine, sidecar.draft(SECRET, about("x")).text) == ("", " two")


def test_text_that_the_tokenizer_cannot_take_does_not_hold_up_later_events(sidecar, capsys):
    open_session(sidecar)
    assert send(sidecar, opened(" " * 2_000_000 + "x"), opened(about("number") + " two", "b.py")) == ["", ""]
    assert "event_not_indexed" in capsys.readouterr().out
    assert sidecar.draft(SECRET, about("number")).text == " two"


def test_files_that_come_before_any_engine_are_indexed_when_one_does(folder):
    with in_process(folder) as sidecar:
        open_session(sidecar)
        assert send(sidecar, opened(SOURCE)) == [""]
        wait = pb.WaitIndexedRequest(secret=SECRET)
        assert code_of(lambda: sidecar.sessions.WaitIndexed(wait, timeout=0.1)) == grpc.StatusCode.DEADLINE_EXCEEDED
        assert code_of(lambda: sidecar.draft(SECRET, "def")) == grpc.StatusCode.FAILED_PRECONDITION

        definition = tokenizer_file(SMOL).read_bytes()
        sidecar.engine.RegisterEngine(engine_pb2.RegisterEngineRequest(hugging_face_json=definition))

        eventually(lambda: sidecar.status().indexed_tokens)  # With nobody waiting for it.
        assert sidecar.sessions.WaitIndexed(wait, timeout=30).indexed_tokens > 50
        assert sidecar.draft(SECRET, "def parse_header").text.startswith("(line")


def test_idle_sessions_expire_and_may_come_back():
    now = 0.0
    table = sessions.Sessions(_native.IndexKind.sam, clock=lambda: now)
    ours, other = sessions.Key(SECRET), sessions.Key(OTHER)
    table.open(ours)
    table.open(other)
    now = Limits.of(Settings()).idle_s - 1
    table.admit_request(other, "", 1)
    now += 2
    table.expire_idle()
    assert (table.find(ours), len(table.all())) == (None, 1)
    table.open(ours)
    assert table.find(ours)


def test_each_socket_reports_health_and_lists_only_its_own_service(sidecar):
    for path, service in [(sidecar.socket, "SessionService"), (sidecar.engine_socket, "EngineService")]:
        with endpoints.connect(path) as channel:
            for name in ("", f"agspec.v1.{service}"):
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
                assert reply.status == health_pb2.HealthCheckResponse.SERVING
            reflection = ProtoReflectionDescriptorDatabase(channel)
            assert [name for name in reflection.get_services() if "agspec" in name] == [f"agspec.v1.{service}"]
            assert reflection.FindFileContainingSymbol(f"agspec.v1.{service}").package == "agspec.v1"


def test_adapters_get_sessions_but_no_drafts_on_their_socket_and_on_tcp(folder, tokenizer):
    tcp = f"127.0.0.1:{free_port()}"
    with in_process(folder, tokenizer, tcp=Tcp(tcp)) as sidecar:
        for channel in (endpoints.connect(sidecar.socket), grpc.insecure_channel(tcp)):
            with channel:
                assert sessions_pb2_grpc.SessionServiceStub(channel).OpenSession(pb.OpenSessionRequest(secret=SECRET))
                with pytest.raises(grpc.RpcError) as caught:
                    engine_pb2_grpc.EngineServiceStub(channel).DraftText(engine_pb2.DraftTextRequest(secret=SECRET))
                assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("lose", ["expire", "evict"])
def test_an_adapters_files_come_back_each_time_that_they_were_freed(folder, tokenizer, monkeypatch, lose):
    tables, build = [], sessions.Sessions.__init__
    monkeypatch.setattr(
        sessions.Sessions, "__init__", lambda *args, **more: build(*args, **more) or tables.append(args[0])
    )
    with in_process(folder, tokenizer) as sidecar, Session(sidecar.socket) as session:
        session.open_file("a.py", SOURCE)
        engine_id = sidecar.engine.RegisterEngine(engine_pb2.RegisterEngineRequest()).engine_id
        for _ in range(3):
            assert session.wait_indexed()
            (live,) = tables[0].all()
            if lose == "expire":
                live.last_used = -1e9
                eventually(lambda: tables[0].expire_idle() or not tables[0].all())
            else:
                eventually(lambda live=live: live.store.evict() and not live.store.bytes)
            # Its next model call is all that happens. Another request then takes that one's place.
            for secret in (session.secret, ""):
                sidecar.engine.StartRequest(engine_pb2.StartRequestRequest(engine_id=engine_id, secret=secret))
            eventually(lambda: sidecar.draft(session.secret, "def parse_header").text.startswith("(line"))
        assert not session.failures
