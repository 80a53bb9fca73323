import contextlib
import http.server
import json
import os
import signal
import subprocess
import threading
from unittest import mock

import grpc
import pytest
from typer.testing import CliRunner

from agspec_adapters import Session
from agspec_adapters.http.identity import identify, opts_out
from agspec_cli.doctor import probes
from agspec_cli.main import app
from agspec_proto.tags import is_off
from agspec_proto.v1 import engine_pb2 as pb
from harness import BIN, SOURCE, free_port, processes, recording_app
from harness.sidecars import Stubs


def problems(stubs, *arguments):
    result = CliRunner().invoke(app, ["doctor", "--socket", str(stubs.socket), *arguments], catch_exceptions=False)
    found = [line for line in result.stdout.splitlines() if line.startswith("problem")]
    assert result.exit_code == bool(found)
    return "\n".join(found)


@pytest.fixture
def start_request(sidecar):
    engine_id = sidecar.engine.RegisterEngine(pb.RegisterEngineRequest()).engine_id
    return lambda secret: sidecar.engine.StartRequest(pb.StartRequestRequest(engine_id=engine_id, secret=secret))


@contextlib.contextmanager
def server(on_request, version="0.35.0"):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"version": version, "data": [{"id": "m"}]}).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            on_request({name.lower(): value for name, value in self.headers.items()}, body)
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}"
        listening.shutdown()


def test_no_sidecar(folder):
    assert "start one with `agspec serve`" in problems(Stubs(folder))


def test_no_engine_and_then_one_with_the_wrong_tokenizer(sidecar):
    assert "no engine uses this sidecar" in problems(sidecar)
    with pytest.raises(grpc.RpcError):
        sidecar.engine.RegisterEngine(pb.RegisterEngineRequest(probe_text=SOURCE, probe_tokens=[1]))
    assert "wrong tokenizer" in problems(sidecar)


def dropping(*names):
    """A gateway without these headers and fields. It returns the secret that reaches the engine."""

    def gateway(*request):
        headers, body = ({name: value for name, value in part.items() if name not in names} for part in request)
        return "" if opts_out(headers, body) or is_off(body.get("vllm_xargs", {})) else identify(headers, body).secret

    return gateway


@pytest.mark.parametrize(
    ("gateway", "version", "expected"),
    [
        (dropping(), "0.35.0", []),
        (dropping(), "0.9.1", ["Install 0.36"]),
        (dropping(), "0.99.0", []),
        (dropping("vllm_xargs"), "0.35.0", ["a gateway drops the field", "`vllm_xargs` is lost on /v1/completions"]),
        (dropping("x-agspec-secret"), "0.35.0", ["--middleware"]),
        (dropping("x-agspec-off"), "0.35.0", []),
        (dropping("prompt_cache_key"), "0.35.0", ["lost on /v1/chat", "lost on /v1/responses", "lost on /v1/messages"]),
        (dropping("vllm_xargs", "x-agspec-secret"), "0.35.0", ["do not reach this sidecar's engine"]),
    ],
)
def test_what_becomes_of_tags(sidecar, start_request, monkeypatch, gateway, version, expected):
    monkeypatch.setattr(probes, "_ARRIVAL_S", 0)
    with server(lambda *request: start_request(gateway(*request)), version) as url:
        found = problems(sidecar, "--url", url)
    for part, line in zip(expected, found.splitlines(), strict=True):
        assert part in line


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "does not share replies or record conversations"),
        ({"AGSPEC_SHARE": "1"}, "the server shares replies"),
        ({"AGSPEC_RECORD": "logs"}, "the server records conversations"),
        ({"AGSPEC_ONE_TEAM": "1"}, "takes all callers for one team"),
    ],
)
def test_a_caller_is_told_what_the_server_does_with_its_text(folder, monkeypatch, variables, expected):
    monkeypatch.chdir(folder)
    flags = ["--share"] if "AGSPEC_SHARE" in variables else []
    with processes.running(folder, *flags) as sidecar, contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, variables, AGSPEC_SOCKET=str(sidecar.socket)):
            served = stack.enter_context(recording_app.serving())
        monkeypatch.setattr(probes, "_ARRIVAL_S", 0)
        said = CliRunner().invoke(app, ["doctor", "--socket", "nobody.sock", "--url", served.url]).stdout
    assert expected in said
    assert ("does not share" in said) == (not variables)


def test_on_the_server_its_own_tcp_setting_hides_no_problem_of_the_engine(sidecar, monkeypatch):
    monkeypatch.setenv("AGSPEC_TCP", f"127.0.0.1:{free_port()}")
    assert "no engine uses this sidecar" in problems(sidecar)


def test_a_server_on_another_machine_is_judged_through_its_url(folder, tokenizer):
    with recording_app.replica(folder / "server", tokenizer, api_key=["right"]) as app:
        assert problems(Stubs(folder), "--url", app.url, "--api-key", "right") == ""
        assert "API key" in problems(Stubs(folder), "--url", app.url, "--api-key", "other")
        app.sidecar.engine.SetDrafting(pb.SetDraftingRequest(drafting=False))
        assert "switched off" in problems(Stubs(folder), "--url", app.url, "--api-key", "right")
    with recording_app.serving(installed=0) as app:
        assert "without AgSpec's middleware" in problems(Stubs(folder), "--url", app.url)


def test_files_at_a_sidecar_that_serves_none_of_the_requests(sidecar, start_request):
    with Session(sidecar.socket) as session:
        for number in range(3):
            session.open_file(f"{number}.py", SOURCE)
        assert session.wait_indexed()
        assert session.id in problems(sidecar)
        assert "the same replica" in problems(sidecar)
        start_request(session.secret)
        assert problems(sidecar) == ""


def test_status_can_be_watched(sidecar):
    command = [BIN / "agspec-sidecar", "status", "--socket", sidecar.socket]
    with subprocess.Popen([*command, "--watch", "--json"], stdout=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["sessions"] == 0
        with Session(sidecar.socket) as session:
            session.open_file("a.py", SOURCE)
            while not (figures := json.loads(process.stdout.readline()))["indexed_tokens"]:
                pass
            assert figures["recent_sessions"][0]["session_id"] == session.id
            assert session.id[:12] in subprocess.run([*command, "--verbose"], capture_output=True, text=True).stdout
        process.send_signal(signal.SIGINT)
    assert process.returncode == 0
