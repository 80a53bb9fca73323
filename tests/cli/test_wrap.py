import contextlib
import fcntl
import json
import os
import pty
import secrets
import signal
import subprocess
import sys
import termios
import threading
from pathlib import Path

import pytest

from agspec_adapters import Session
from agspec_adapters.http.identity import identify
from agspec_cli.wrap import folder_files, folder_session
from agspec_proto.tags import session_id
from harness import BIN, SOURCE, about, eventually, free_port, processes, recording_app
from harness.scaffolds import QUIET, environment_of
from harness.sidecars import Stubs


def wrap(folder, *command, **options):
    environment = os.environ | {"AGSPEC_SOCKET": str(Stubs(folder).socket)} | options.pop("variables", {})
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"cwd": folder} | options
    return subprocess.Popen([BIN / "agspec", "wrap", "--", *command], env=environment, text=True, **streams)


def test_without_a_sidecar_it_warns_and_passes_on_streams_arguments_and_the_exit_code(folder):
    process = wrap(folder, "sh", "-c", 'cat; echo "$1"; yes | head -0; exit 7', "sh", "--help")
    output, errors = process.communicate("in\n", timeout=60)
    assert (process.returncode, output) == (7, "in\n--help\n")
    assert [line.split()[1] for line in errors.splitlines()] == ["no", "session", "no"]
    assert "is not known" in errors.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_command_has_the_terminal_and_gets_the_signal(folder, number):
    _, terminal = pty.openpty()
    process = wrap(folder, "sh", "-c", "test -t 0 && echo $$ && exec sleep 60", stdin=terminal)
    command = int(process.stdout.readline())
    process.send_signal(number)
    assert process.wait(30) == -number
    eventually(lambda: not processes.is_running(command))


def test_keys_reach_the_command_once_and_it_can_be_suspended(folder):
    program = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
print(os.getpid(), flush=True)
while signal.sigwait([signal.SIGINT, signal.SIGUSR1]) == signal.SIGINT:
    print("interrupted", flush=True)
"""
    keys, terminal = pty.openpty()
    own_terminal = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    process = wrap(folder, sys.executable, "-c", program, stdin=terminal, **own_terminal)
    command = int(process.stdout.readline())
    os.kill(process.pid, signal.SIGSTOP)  # So that a second one could not merge with the first.
    os.write(keys, b"\x03")
    assert process.stdout.readline() == "interrupted\n"
    os.kill(process.pid, signal.SIGCONT)
    process.send_signal(signal.SIGUSR1)
    assert (process.communicate(timeout=30)[0], process.returncode) == ("", 0)

    process = wrap(folder, "sh", "-c", "echo $$; kill -STOP $$; exit 3", stdin=terminal)
    command = int(process.stdout.readline())
    eventually(lambda: processes.state_of(process.pid) == processes.state_of(command) == "T")
    process.send_signal(signal.SIGCONT)
    assert process.wait(30) == 3


# What macOS or Windows lacks. Linux's own watcher and sockets still do the work.
ELSEWHERE = """
import os, signal, socket, sys, watchdog.observers, asyncio, ctypes, sysconfig, urllib.request
sysconfig.get_config_vars()
for module, names in ((os, "getuid O_PATH sysconf"), (signal, "sigwaitinfo")):
    for name in names.split():
        delattr(module, name)
sys.platform = "darwin"
sys.modules.update(dict.fromkeys(["grpc", "agspec_core._native", "numpy"]))

def forbid(event, arguments):
    is_proc = event == "open" and str(arguments[0]).startswith("/proc")
    if is_proc or (event == "socket.connect" and arguments[0].family == socket.AF_UNIX):
        raise FileNotFoundError(f"no {event} here")

sys.addaudithook(forbid)
"""


def test_on_a_laptop_the_folder_goes_to_the_models_url_and_to_its_groups_replica(folder, tokenizer):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(ELSEWHERE)
    (project := folder / "project").mkdir()
    (project / "a.py").write_text(SOURCE)
    program = """
import httpx, os
headers = {"OpenAI-Project": os.environ["OPENAI_PROJECT_ID"], "Authorization": "Bearer right"}
request = httpx.post(os.environ["OPENAI_BASE_URL"] + "/completions", json={"prompt": "a"}, headers=headers).request
print(os.environ["AGSPEC_SECRET"], request.headers["x-session-id"], flush=True)
input()
"""
    group = secrets.token_hex(16)
    with recording_app.replica(folder / "server", tokenizer, api_key=["right"]) as app:
        variables = {"OPENAI_BASE_URL": app.url, "OPENAI_API_KEY": "right", "AGSPEC_GROUP": group}
        variables |= {"PYTHONPATH": str(folder / "site")}
        process = wrap(folder, sys.executable, "-c", program, cwd=project, variables=variables)
        secret, route = process.stdout.readline().split()
        assert route == secret.partition(".")[2] == session_id(group)
        eventually(lambda: app.sidecar.draft(secret, "def parse_header").text.startswith("(line"))
        doctor = [BIN / "agspec", "doctor", "--url", app.url, "--socket", folder / "nobody.sock"]
        subprocess.run(doctor, env=os.environ | variables, check=True, timeout=60)
        errors = process.communicate("\n", timeout=30)[1]
    assert [line.split()[1] for line in errors.splitlines()] == ["session", "drafts"]


def test_a_missing_command_exits_as_in_a_shell(folder):
    process = wrap(folder, "no-such-agent")
    assert "not found" in process.communicate(timeout=60)[1]
    assert process.returncode == 127


def test_python_keeps_its_own_start_up_and_path(folder):
    (folder / "mine").mkdir()
    (folder / "mine/sitecustomize.py").write_text("print('mine ran')")
    program = "import os; print(os.environ['PYTHONPATH'])"
    process = wrap(folder, sys.executable, "-c", program, variables={"PYTHONPATH": "mine"})
    assert process.communicate(timeout=60)[0].splitlines()[-2:] == ["mine ran", "mine"]


def test_a_scaffold_that_the_adapter_does_not_fit_still_runs(folder):
    (folder / "aider/coders").mkdir(parents=True)
    (folder / "aider/coders/__init__.py").write_text("print('a future aider')")
    output, errors = wrap(folder, sys.executable, "-c", "import aider.coders").communicate(timeout=60)
    assert output == "a future aider\n"
    assert "no aider adapter" in errors


def test_a_vendor_gets_no_secret(folder):
    program = """
import httpx, os
print("ANTHROPIC_CUSTOM_HEADERS" in os.environ)
for url in (os.environ["OPENAI_BASE_URL"], "https://api.example.org"):
    request = httpx.Request("POST", url, headers={"OpenAI-Project": os.environ["OPENAI_PROJECT_ID"]})
    print("openai-project" in request.headers)
"""
    urls = {"OPENAI_BASE_URL": "http://127.0.0.1:9", "ANTHROPIC_BASE_URL": "https://api.example.org"}
    output, errors = wrap(folder, sys.executable, "-c", program, variables=urls).communicate(timeout=60)
    assert output.split() == ["False", "True", "False"]
    assert "$ANTHROPIC_BASE_URL are not tagged" in errors


def test_any_other_command_gets_a_session_that_follows_its_folder(folder, sidecar):
    project = folder / "project"
    project.mkdir()
    (project / "a.py").write_text(SOURCE)
    (project / "grpc.py").write_text("raise SystemExit")  # The helper must not import the project's files.
    (project / ".env").write_text(about("password") + " hunter2")
    program = "import json, os; print(json.dumps(dict(os.environ)), flush=True); input()"
    urls = dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"], "http://127.0.0.1:9")
    process = wrap(folder, sys.executable, "-c", program, cwd=project, variables=urls)
    environment = json.loads(process.stdout.readline())
    secret = environment["AGSPEC_SECRET"]
    custom = dict(line.lower().split(": ") for line in environment["ANTHROPIC_CUSTOM_HEADERS"].splitlines())
    assert custom["x-session-id"] == session_id(secret)
    for headers in (custom, {"openai-project": environment["OPENAI_PROJECT_ID"]}):
        assert identify(headers, {}).secret == secret

    eventually(lambda: sidecar.status().indexed_tokens)
    eventually(lambda: sidecar.draft(secret, "def parse_header").text.startswith("(line"))
    (project / "new.txt").write_text(about("number") + " three")
    eventually(lambda: sidecar.draft(secret, about("number")).text == " three")
    assert "hunter" not in sidecar.draft(secret, about("password")).text
    errors = process.communicate("\n", timeout=30)[1]
    assert session_id(secret) in errors
    assert secret not in errors
    eventually(lambda: sidecar.status().sessions == 0)
    eventually(lambda: not Path(environment["AGSPEC_FOLDER_LEASE"]).exists())


@pytest.mark.scaffolds
@pytest.mark.short
def test_the_folders_session_ends_once_the_command_turns_out_to_be_a_scaffold(folder, sidecar):
    (folder / "a.py").write_text(SOURCE)
    # A child that imports a scaffold is not the command.
    program = (
        "import os, subprocess, sys; subprocess.run([sys.executable, '-c', 'import minisweagent.agents.default']);"
        "print(not os.path.getsize(os.environ['AGSPEC_FOLDER_LEASE']), flush=True); input();"
        "import minisweagent.agents.default; input()"
    )
    process = wrap(
        folder, environment_of("mini") / "bin/python", "-c", program, variables=QUIET | {"HOME": str(folder)}
    )
    assert next(line for line in process.stdout if line in ("True\n", "False\n")) == "True\n"
    eventually(lambda: sidecar.status().sessions == 1)
    print(file=process.stdin, flush=True)
    eventually(lambda: sidecar.status().sessions == 0, timeout_s=60)
    assert process.poll() is None
    process.communicate("\n", timeout=30)


def test_settings_reach_the_command_from_flags_and_a_file(folder):
    (folder / "token").write_text("the token of the sidecar\n")
    (folder / "agspec.toml").write_text('token-file = "token"\ngroup = "the one in the file"\nsocket = "nobody.sock"')
    flags = ["--config", "agspec.toml", "--group", "the one in the flag", "--tcp", f"127.0.0.1:{free_port()}"]
    command = [BIN / "agspec", "wrap", *flags, "--", "env"]
    variables = os.environ | {"AGSPEC_GRUOP": "x", "AGSPEC_SERVICE_HOST": "x"}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=60)
    assert set(result.stdout.splitlines()) >= {
        "AGSPEC_TOKEN=the token of the sidecar",
        "AGSPEC_GROUP=the one in the flag",
        f"AGSPEC_SOCKET={folder}/nobody.sock",
    }
    assert [line for line in result.stderr.splitlines() if line.startswith("warning")] == [
        "warning: AGSPEC_GRUOP is no setting, and is ignored; did you mean AGSPEC_GROUP?"
    ]


@pytest.fixture
def repository(folder):
    (folder / "project/out").mkdir(parents=True)
    subprocess.run(["git", "init", "-q", folder / "project"], check=True)
    (folder / "project/.gitignore").write_text("out/\n")
    (folder / "project/a.py").write_text(SOURCE)
    return folder / "project"


@pytest.mark.parametrize("has_watches", [True, False])
def test_build_output_keeps_no_new_source_file_out(repository, sidecar, monkeypatch, has_watches):
    said = []
    monkeypatch.chdir(repository)
    monkeypatch.setattr(folder_session, "_say", said.append)
    monkeypatch.setattr(folder_session, "_MAX_NEW_FILES", 5)
    (limit := repository.parent / "limit").write_text("8192" if has_watches else "4")
    monkeypatch.setattr(folder_files, "_WATCH_LIMITS", [limit])
    with Session(sidecar.socket) as session, following(repository, session):
        eventually(lambda: sidecar.status().indexed_tokens)
        for number in range(20):
            (repository / f"out/{number}.html").write_text(about("page") + " nine")
        (repository / "new.txt").write_text(about("number") + " three")
        eventually(lambda: sidecar.draft(session.secret, about("number")).text == " three")
        assert "nine" not in sidecar.draft(session.secret, about("page")).text
        (repository / "new.txt").unlink()
        eventually(lambda: not sidecar.draft(session.secret, about("number")).text)
    assert ["inotify" in each for each in said] == [True] * (not has_watches)


@contextlib.contextmanager
def following(repository, session):
    ended = threading.Event()
    thread = threading.Thread(target=folder_session._Folder(repository, session).run, args=(ended,))
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def test_the_latest_file_is_found_among_over_fifty_thousand(repository, monkeypatch):
    monkeypatch.chdir(repository)
    os.utime(repository / ".gitignore", (1, 1))
    for number in range(50_100):
        os.link(repository / ".gitignore", repository / f"A{number}")
    listed = folder_files.listing(repository, pytest.fail)
    assert (listed[0].name, len(listed)) == ("a.py", 50_102)
