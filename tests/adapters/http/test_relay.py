"""Files through the model server's own port."""

import contextlib
import json
import logging

import grpc
import pytest

from agspec_adapters import Session
from agspec_adapters.client import http_channel, sender
from agspec_adapters.http import relay
from agspec_proto.endpoints import KEY_PROOF_FIELD, key_proof
from harness import SOURCE, about, eventually, free_port, recording_app
from harness.sidecars import Stubs, in_process

KEY = "the key of this server"


@pytest.fixture
def app(folder, tokenizer):
    with recording_app.replica(folder / "server", tokenizer, api_key=[KEY]) as running:
        yield running


def remote(folder, app, **options):
    return Session(folder / "nobody.sock", **{"url": app.url, "api_key": KEY} | options)


def drafts(sidecar, session, context):
    with contextlib.suppress(grpc.RpcError):
        return sidecar.draft(session.secret, context).text


@pytest.mark.parametrize("has_tcp", [False, True])
def test_where_grpc_is_out_of_reach_the_url_and_key_are_enough(folder, app, has_tcp):
    with remote(folder, app, tcp=has_tcp and f"127.0.0.1:{free_port()}") as session:
        for number in range(300):
            session.open_file(f"{number}.py", SOURCE)
        session.edit_file("a.txt", about("colour") + " bleu ciel é")
        assert session.wait_indexed(30)
        assert drafts(app.sidecar, session, about("colour")).startswith(" bleu")
        assert (session.failures, app.sidecar.status().recent_sessions[0].events) == ({}, 301)
    eventually(lambda: app.sidecar.status().sessions == 0)


def test_grpc_is_the_first_choice(app, sidecar):
    with Session(sidecar.socket, url=app.url, api_key=KEY) as session:
        assert session.wait_indexed(30)
        assert (sidecar.status().sessions, app.sidecar.status().sessions) == (1, 0)


@pytest.mark.parametrize(("key", "cause"), [("", "API key is missing"), ("wrong", "or wrong"), ("a\nb", "in a header")])
def test_without_the_key_nothing_is_opened(folder, app, caplog, monkeypatch, key, cause):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with remote(folder, app, api_key=key) as session:
        eventually(lambda: cause in caplog.text)
        assert not session.wait_indexed(0)
    assert app.sidecar.status().sessions == 0


def test_a_proof_of_the_key_does_in_place_of_a_dropped_header(app):
    proofs = [key_proof(KEY), key_proof(""), KEY, None, "é"]
    statuses = [app.client.post("agspec/GetStatus", json={KEY_PROOF_FIELD: each}).status_code for each in proofs]
    assert statuses == [200, 401, 401, 401, 401]


def test_the_models_url_is_trusted_by_tls_ca_or_by_the_systems_store(folder, tokenizer, tls, monkeypatch):
    certificate = tls[1]
    with recording_app.replica(folder / "server", tokenizer, tls=(certificate, folder / "key.pem")) as app:
        for variable, is_trusted in (("UNRELATED", False), ("AGSPEC_TLS_CA", True), ("SSL_CERT_FILE", True)):
            http_channel._tls.cache_clear()
            with monkeypatch.context() as patch:
                patch.setenv(variable, str(certificate))
                with remote(folder, app) as session:
                    assert session.wait_indexed(10 if is_trusted else 0.5) == is_trusted
    http_channel._tls.cache_clear()


def test_a_body_without_the_key_is_refused_unparsed(app):
    assert app.client.post("agspec/OpenSession", content=b"[" * 100_000).status_code == 401


def test_a_late_check_does_not_restart_the_upload(folder, app, monkeypatch):
    def read_late(channel):
        raise TimeoutError

    monkeypatch.setattr(http_channel, "_CHECK_S", 0)
    with remote(folder, app) as session:
        session.open_file("a.py", SOURCE)
        assert session.wait_indexed(30)
        monkeypatch.setattr(http_channel.HttpChannel, "_read_epoch", read_late)
        session.open_file("b.py", SOURCE)
        assert session.wait_indexed(10)
        assert app.sidecar.status().recent_sessions[0].events == 2


@pytest.mark.parametrize("password", ["hunter2", "hunter2/#?", "a@hunter2"])
def test_no_log_shows_a_password_in_the_url(folder, caplog, password):
    caplog.set_level(logging.INFO)
    with recording_app.serving(installed=0) as app:
        url = app.url.replace("//", f"//ann:{password}@")
        with remote(folder, app, url=url):
            eventually(lambda: "no sidecar answers" in caplog.text)
    assert "127.0.0.1" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_server_without_agspec_gets_no_text_and_is_asked_ever_more_rarely(folder, caplog, monkeypatch):
    monkeypatch.setattr(sender, "_RETRY_S", 0.001)
    with recording_app.serving(installed=0) as app, remote(folder, app) as session:
        session.open_file("a.py", SOURCE)
        eventually(lambda: session.failures.get("no sidecar answers", 0) > 64)
        assert len(app.bodies) <= 8 + session.failures["no sidecar answers"] // 32
    assert set(app.bodies) == {b""}
    assert "without AgSpec's middleware" in caplog.text


def test_a_secret_file_does_not_leave_the_machine(folder, app, monkeypatch):
    heard, answer = [], relay.Relay.answer
    monkeypatch.setattr(relay.Relay, "answer", lambda *call: heard.append(call[2]) or answer(*call))
    with remote(folder, app) as session:
        session.open_file("src/.env", "PASSWORD=hunter2")
        session.tool_output("PASSWORD=hunter2", command="cd src && grep PASS .env")
        session.edit_file("a.py", SOURCE)
        assert session.wait_indexed(30)
    assert b"parse_header" in b"".join(heard)
    assert b"hunter2" not in b"".join(heard)


def test_files_come_back_after_a_restart_even_if_a_request_has_opened_the_session(folder, tokenizer, monkeypatch):
    monkeypatch.setattr(http_channel.HttpChannel, "idle_s", 0.5)
    monkeypatch.setattr(http_channel, "_CHECK_S", 0)
    monkeypatch.setenv("AGSPEC_SOCKET", str(Stubs(folder).socket))
    with recording_app.serving() as app, remote(folder, app) as session:
        session.open_file("a.txt", about("colour") + " blue")
        for _ in range(2):
            with in_process(folder, tokenizer) as sidecar:
                assert app.client.post("agspec/OpenSession", json={"secret": session.secret}).is_success
                eventually(lambda: drafts(sidecar, session, about("colour")) == " blue")
        assert app.client.post("agspec/GetStatus").status_code == 424


def test_an_event_that_is_too_large_on_the_way_holds_up_no_other(folder, app, monkeypatch):
    monkeypatch.setattr(relay, "MAX_BODY_BYTES", 1000)
    with remote(folder, app) as session:
        session.open_file("big.py", SOURCE * 9)
        session.open_file("a.txt", about("colour") + " blue")
        assert session.wait_indexed(30)
        assert (drafts(app.sidecar, session, about("colour")), session.failures) == (" blue", {"event refused": 1})


@pytest.mark.parametrize(
    ("method", "body", "status"),
    [
        ("OpenSession", b"marmalade", 400),
        ("OpenSession", b'["marmalade"]', 400),
        ("OpenSession", b'{"secret": {"marmalade": 1}}', 400),
        ("OpenSession", b'{"secret": "short"}', 400),
        ("OpenSession", b"[" * 100_000, 400),
        ("StreamEvents", b'{"messages": 3}', 400),
        ("StreamEvents", json.dumps({"messages": [{}] * 5000}), 400),
        ("StreamEvents", b'{"messages": [{"secret": "marmalade marmalade"}]}', 410),
        ("DraftText", b"{}", 404),
        ("OpenSession", b'{"editFormat": 1e400}', 400),
    ],
    ids=range(10),
)
def test_a_bad_call_gets_its_cause_and_none_of_its_text(app, method, body, status):
    response = app.client.post(f"agspec/{method}", content=body, headers={"Authorization": f"Bearer {KEY}"})
    assert response.status_code == status
    assert "marmalade" not in response.json()["agspec_error"]


def test_the_status_tells_nothing_of_other_callers(folder, app):
    with remote(folder, app) as session:
        assert session.wait_indexed(30)
        status = app.client.post("agspec/GetStatus", headers={"Authorization": f"Bearer {KEY}"}).json()
    health = {"hasTokenizer", "engines", "drafting", "speedup", "recentSpeedup", "residentBytes", "memoryLimitBytes"}
    assert status.keys() == health | {"sharesReplies", "recordsConversations", "oneTeam"}
