import ast
import os
import pty
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from agspec_adapters import scaffolds
from agspec_proto.tags import session_id
from harness import BIN, SOURCE, about, free_port, recording_app
from harness.sidecars import Stubs


def wrap(folder, *command, **options):
    environment = os.environ | {"AGSPEC_SOCKET": str(Stubs(folder).socket)} | options.pop("variables", {})
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"cwd": folder} | options
    return subprocess.Popen([BIN / "agspec", "wrap", "--", *command], env=environment, text=True, **streams)


def test_it_is_silent_and_passes_on_streams_arguments_and_the_exit_code(folder):
    process = wrap(folder, "sh", "-c", 'cat; echo "$1"; yes | head -0; exit 7', "sh", "--help")
    output, errors = process.communicate("in\n", timeout=60)
    assert (process.returncode, output, errors) == (7, "in\n--help\n", "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_it_becomes_the_command_with_its_terminal_and_signals(folder, number):
    _, terminal = pty.openpty()
    process = wrap(folder, "sh", "-c", "test -t 0 && echo $$ && exec sleep 60", stdin=terminal)
    assert int(process.stdout.readline()) == process.pid
    process.send_signal(number)
    assert process.wait(30) == -number


# What macOS or Windows lacks. Linux's own sockets still do the work.
ELSEWHERE = """
import os, socket, sys, asyncio, ctypes, sysconfig, urllib.request
sysconfig.get_config_vars()
del os.getuid, os.O_PATH, os.sysconf
sys.platform = "darwin"
sys.modules.update(dict.fromkeys(["grpc", "agspec_core._native", "numpy"]))

def forbid(event, arguments):
    is_proc = event == "open" and str(arguments[0]).startswith("/proc")
    if is_proc or (event == "socket.connect" and arguments[0].family == socket.AF_UNIX):
        raise FileNotFoundError(f"no {event} here")

sys.addaudithook(forbid)
"""


def test_on_a_laptop_a_sessions_files_go_to_the_models_url_and_nothing_else_does(folder, tokenizer):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(ELSEWHERE)
    (folder / "a.py").write_text(SOURCE)
    (folder / "unread.py").write_text(about("number") + " three")
    program = """
from agspec_adapters import Session
session = Session()
session.open_file("a.py", open("a.py").read())
print(session.wait_indexed(30) and session.secret, flush=True)
input()
"""
    with recording_app.replica(folder / "server", tokenizer, api_key=["right"]) as app:
        variables = {"OPENAI_BASE_URL": app.url, "OPENAI_API_KEY": "right", "AGSPEC_URL": app.url}
        variables |= {"PYTHONPATH": str(folder / "site")}
        process = wrap(folder, sys.executable, "-c", program, variables=variables)
        secret = process.stdout.readline().strip()
        assert app.sidecar.draft(secret, "def parse_header").text.startswith("(line")
        assert [each.events for each in app.sidecar.status().recent_sessions] == [1]
        doctor = [BIN / "agspec", "doctor", "--socket", folder / "nobody.sock"]
        subprocess.run(doctor, env=os.environ | variables, check=True, timeout=60)
        assert process.communicate("\n", timeout=30)[1] == ""


def test_it_sets_no_variable_that_an_sdk_would_send_to_another_host(folder):
    given = dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"], "http://127.0.0.1:9")
    output = wrap(folder, "env", "-0", variables=given).communicate(timeout=60)[0]
    added = dict(entry.split("=", 1) for entry in output.split("\0") if entry).items() - (os.environ | given).items()
    added = {name: value for name, value in added if name != "LC_CTYPE"}  # Python itself may set that one.
    assert added.keys() == {"AGSPEC_SOCKET", "AGSPEC_SECRET", "AGSPEC_ROUTE", "PYTHONPATH"}
    assert added["AGSPEC_ROUTE"] == session_id(added["AGSPEC_SECRET"])


def test_the_start_up_hook_is_valid_in_old_pythons_and_imports_nothing_there(folder):
    hook = Path(scaffolds.__file__).with_name("startup") / "sitecustomize.py"
    ast.parse(hook.read_text(), feature_version=(3, 4))
    program = f"""
import sys
sys.version_info = (2, 7, 18)
sys.path.insert(0, {str(hook.parent)!r})
import sitecustomize
print(sorted({{"agspec_import_hook", "__future__", "importlib", "typing"}} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-S", "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_a_missing_command_exits_as_in_a_shell(folder):
    process = wrap(folder, "no-such\x1b[2J")
    assert process.communicate(timeout=60)[1] == "agspec: no-such\ufffd[2J: command not found, or not executable\n"
    assert process.returncode == 127


def test_python_keeps_its_own_start_up_and_path(folder):
    (folder / "mine").mkdir()
    (folder / "mine/sitecustomize.py").write_text("print('mine ran')")
    program = "import os; print(os.environ['PYTHONPATH'])"
    process = wrap(folder, sys.executable, "-c", program, variables={"PYTHONPATH": "mine"})
    assert process.communicate(timeout=60)[0].splitlines()[-2:] == ["mine ran", "mine"]


@pytest.mark.parametrize(
    ("mark", "command"),
    [("uv-receipt.toml", "uv tool install aider-chat --with "), ("pipx_metadata.json", "pipx inject aider-chat ")],
)
def test_an_agent_without_the_client_is_told_how_to_get_it(folder, mark, command):
    venv.create(folder / "aider-chat")
    (folder / "aider-chat" / mark).touch()
    (folder / "aider/coders").mkdir(parents=True)
    (folder / "aider/coders/__init__.py").touch()
    process = wrap(folder, folder / "aider-chat/bin/python", "-c", "import aider.coders")
    assert command in process.communicate(timeout=60)[1]
    assert process.returncode == 0


def test_a_scaffold_that_the_adapter_does_not_fit_still_runs(folder):
    (folder / "aider/coders").mkdir(parents=True)
    (folder / "aider/coders/__init__.py").write_text("print('a future aider')")
    output, errors = wrap(folder, sys.executable, "-c", "import aider.coders").communicate(timeout=60)
    assert output == "a future aider\n"
    assert "no aider adapter" in errors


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
