import contextlib
import http.server
import json
import signal
import subprocess
import threading

import grpc
import pytest
from typer.testing import CliRunner

from agspec_adapters import Session
from agspec_adapters.http.identity import identify
from agspec_cli import doctor as doctor_module
from agspec_cli.main import app
from agspec_proto.v1 import engine_pb2 as pb
from harness import BIN, SOURCE, free_port, recording_app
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


@pytest.mark.parametrize(
    ("gateway", "version", "problem"),
    [
        (identify, "0.35.0", ""),
        (identify, "0.9.1", "Install 0.36"),
        (identify, "0.99.0", ""),
        (lambda headers, body: identify(headers, {}), "0.35.0", "a gateway drops the tags"),
        (lambda headers, body: identify({}, body), "0.35.0", "--middleware"),
        (None, "0.35.0", "do not reach this sidecar's engine"),
    ],
)
def test_what_becomes_of_tags(sidecar, start_request, monkeypatch, gateway, version, problem):
    monkeypatch.setattr(doctor_module, "_PROBE_WAIT_S", 0)
    with server(lambda *request: gateway and start_request(gateway(*request).secret), version) as url:
        found = problems(sidecar, "--url", url)
    assert problem in found
    assert len(found.splitlines()) == bool(problem)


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
            assert session.id[:12] in subprocess.run(command, capture_output=True, text=True).stdout
        process.send_signal(signal.SIGINT)
    assert process.returncode == 0
