import contextlib
import os
import socket

import pytest

from agspec_adapters.http.identity import identify
from agspec_cli.processes import spawn, stop
from harness import ROOT, SOURCE, eventually, free_port, model_server, servers
from harness.model_server import Line
from harness.processes import accepted_from_files
from harness.scaffolds import BIG_FILE, EDITED, QUIET, START, check_draft, check_tags, environment_of, run

pytestmark = pytest.mark.scaffolds

PROGRAM = ROOT / "tests/harness/openhands_program.py"


def python():
    return environment_of("openhands") / "bin/python"


def view_and_edit(path):
    edit = {"command": "str_replace", "path": str(path), "old_str": SOURCE, "new_str": EDITED}
    return [
        Line("Look.", "file_editor", {"command": "view", "path": str(path)}),
        Line("Edit.", "file_editor", edit, probe=START),
    ]


@pytest.fixture
def project(folder):
    (folder / "project").mkdir()
    (folder / "project/big.py").write_text(BIG_FILE)
    return folder / "project"


@contextlib.contextmanager
def agent_server(folder):
    port = free_port()
    command = [
        "env",
        "-C",
        folder,
        python(),
        "-m",
        "openhands.agent_server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    quiet = {"HOME": str(folder), "OH_ENABLE_VSCODE": "false", "OH_PRELOAD_TOOLS": "false"}
    process = spawn(command, os.environ | QUIET | quiet)

    def listens():
        assert process.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        eventually(listens, timeout_s=120)
        yield f"http://127.0.0.1:{port}"
    finally:
        stop(process)


@pytest.mark.parametrize("workspace", ["local", "remote"])
def test_roles_are_tagged_and_an_edit_is_drafted_from_lines_never_seen(folder, project, sidecar, workspace):
    delegate = Line("Ask.", "task", {"prompt": "Say hello.", "subagent_type": "general-purpose"})
    script = [*view_and_edit(project / "big.py"), delegate, Line("Hello."), Line("Done."), Line("A summary.")]
    with contextlib.ExitStack() as stack:
        url, heard = stack.enter_context(model_server.serving(script, sidecar.stubs, is_aside=is_title))
        server = [stack.enter_context(agent_server(folder))] if workspace == "remote" else []
        run([python(), PROGRAM, "openai/condensed", url, project, *server], folder, sidecar.socket)
    assert EDITED in (project / "big.py").read_text()
    assert "parse_header" not in str(heard[1].body)
    if server:  # The sandbox cannot tag a sub-agent, so the middleware does.
        heard[3].tags["agspec_role"] = identify(heard[3].headers, heard[3].body).role
        assert identify(heard[0].headers, heard[0].body).role == "main"
    assert len(check_tags(heard, ["main", "main", "main", "sub-agent", "main", "condenser"])) == 1
    if sidecar.stubs:
        check_draft(heard[1])
        eventually(lambda: sidecar.stubs.status().sessions == 0)


def is_title(body):
    return "title" in str(body["messages"][0]).lower() and not body.get("tools")


@pytest.mark.vllm
def test_without_an_adapter_real_vllm_sees_one_session(folder, project):
    (project / "big.py").write_text(SOURCE)
    replies = [*(servers.tool_call(line.tool, line.arguments) for line in view_and_edit(project / "big.py")), "Done."]
    # OpenHands sends no temperature, and this build of vLLM gets no drafts for sampled requests.
    greedy = "--override-generation-config", '{"temperature": 0}'
    port = free_port()
    with servers.serving(folder / "server", *greedy, AGSPEC_METRICS=f"127.0.0.1:{port}") as server:
        server.script(replies)
        run([python(), PROGRAM, "openai/stand-in", f"{server.url}/v1", project], folder, "none", wrapped=False)
        status = server.sidecar.status()
        assert accepted_from_files(port) >= 20
    assert (project / "big.py").read_text() == EDITED
    assert [session.requests for session in status.recent_sessions] == [3]
