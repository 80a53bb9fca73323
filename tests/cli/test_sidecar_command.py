import json
import shutil
import signal
import stat
import subprocess

import pytest

from agspec_adapters import Session
from agspec_cli.processes import start_sidecar, stop
from agspec_proto.tags import Tags
from harness import BIN, SMOL, SOURCE, eventually, processes
from harness.sidecars import Stubs, in_process


def sidecar_command(*arguments):
    return subprocess.run([BIN / "agspec-sidecar", *map(str, arguments)], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(("number", "policy"), [(signal.SIGTERM, "paper"), (signal.SIGINT, "adaptive")])
def test_it_serves_privately_logs_no_text_and_stops_cleanly_with_a_client_attached(folder, number, policy):
    stubs = Stubs(folder / "new folder")
    with (folder / "log").open("wb") as log, Session(stubs.socket) as session:
        process = start_sidecar(stubs.socket, "--tokenizer", SMOL, "--policy", policy, log=log)
        try:
            session.open_file("canary.py", SOURCE)
            assert session.wait_indexed(30)
            assert stubs.draft(session.secret, SOURCE.partition(" ValueError")[0]).text.startswith(" ValueError")
            sockets = [path for path in stubs.socket.parent.iterdir() if path.is_socket()]
            assert [stat.S_IMODE(path.stat().st_mode) for path in sockets] == [0o600] * 3
            assert json.loads(sidecar_command("status", "--json", "--socket", stubs.socket).stdout)["sessions"] == 1
            process.send_signal(number)
            assert process.wait(30) == 0
        finally:
            stop(process)
    assert not any(path.exists() for path in sockets)
    logged = (folder / "log").read_text()
    events = [json.loads(line)["event"] for line in logged.splitlines() if line.startswith("{")]
    assert [event for event in events if event != "tokenizer_ready"] == ["listening", "session_opened", "stopped"]
    assert session.id in logged
    assert not any(private in logged for private in (session.secret, "parse_header", "canary"))


def test_it_listens_again_when_a_cleaner_has_removed_its_folder(folder):
    stubs = Stubs(folder / "temporary")
    process = start_sidecar(stubs.socket, "--tokenizer", SMOL, "--idle-seconds", "1")
    try:
        shutil.rmtree(stubs.socket.parent)
        eventually(
            lambda: stubs.socket.exists() and len([each for each in folder.glob("*/*") if each.is_socket()]) == 3
        )
        with Session(stubs.socket) as session:
            session.open_file("a.py", SOURCE)
            assert session.wait_indexed(30)
            assert stubs.draft(session.secret, "def parse_header").text.startswith("(line")
    finally:
        stop(process)


def test_drafting_stays_as_it_was_switched_over_a_restart(folder, tokenizer):
    seen = []
    for position in ("off", "on", "on"):
        with in_process(folder, tokenizer) as sidecar:
            seen.append(sidecar.status().drafting)
            assert sidecar_command("drafting", position, "--socket", sidecar.socket).returncode == 0
    assert seen == [True, False, True]


def test_a_role_cannot_command_the_terminal(folder):
    with processes.running(folder) as sidecar:
        sidecar.decode(Tags("s" * 32, "a\x1b]0;title\x07\x9b2J\r\n[red]b"), list(range(50)), list(range(50)))
        shown = sidecar_command("status", "--verbose", "--socket", sidecar.socket).stdout
    assert "[red]b" in shown
    assert shown.replace("\n", "").isprintable()


def test_a_second_sidecar_is_refused_but_a_dead_ones_socket_is_reused(folder):
    stubs = Stubs(folder)
    first = start_sidecar(stubs.socket)
    try:
        second = sidecar_command("run", "--socket", stubs.socket)
        assert (second.returncode, "another sidecar is using" in second.stderr) == (1, True)
        assert stubs.status().sessions == 0
    finally:
        first.kill()
        first.wait()
    assert stubs.socket.is_socket()
    third = start_sidecar(stubs.socket)
    try:
        assert stubs.status().sessions == 0
    finally:
        stop(third)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run --socket {}/notes.txt", "is not a socket"),
        ("run --socket {}/notes.txt/s", "cannot listen on"),
        ("run --socket {}/" + "x" * 110, "longer than"),
        ("run --socket {0}/s --engine-socket {0}/s", "must differ"),
        ("run --socket {}/s --tcp 0.0.0.0:0", "not a loopback address"),
        ("run --socket {}/s --tcp 7000", "HOST:PORT"),
        ("run --socket {0}/s --tokenizer {0}/notes.txt", "not a valid tokenizer.json"),
        ("run --socket {0}/s --corpus {0}/notes.txt", "not an AgSpec corpus"),
        ("run --socket {0}/s --profile {0}/notes.txt", "notes.txt:1: invalid JSON"),
        ("run --socket {}/s --policy adaptive --index suffix", "are for --policy paper"),
        ("status --socket {}/s", "no sidecar answers"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(folder, arguments, cause):
    (folder / "notes.txt").write_text("mine")
    result = sidecar_command(*arguments.format(folder).split())
    (line,) = result.stderr.splitlines()
    assert (result.returncode, cause in line) == (1, True)
    assert (folder / "notes.txt").read_text() == "mine"
