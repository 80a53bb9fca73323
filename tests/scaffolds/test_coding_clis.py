"""Claude Code, Codex and opencode, set up as docs/agents.md says, against real vLLM."""

import json
import os
import re
import tempfile
from pathlib import Path

import pytest

from agspec_proto.v1 import engine_pb2
from harness import SOURCE, servers
from harness.scaffolds import EDITED, environment_of, run

pytestmark = [pytest.mark.scaffolds, pytest.mark.vllm]

# No account or setting of whoever runs the tests may reach these programs.
THEIR_VARIABLES = re.compile(r"ANTHROPIC_|CLAUDE|CODEX_|OPENAI_|OPENCODE_|XDG_")


def claude(url, file):
    calls = [
        ("Read", {"file_path": file}),
        ("Edit", {"file_path": file, "old_string": SOURCE, "new_string": EDITED}),
    ]
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "1000",
    }
    return calls, ["--model", "stand-in", "-p", "Edit.", "--allowedTools", "Read,Edit,Bash"], variables


def codex(url, file):
    hunk = "".join(sign + line for sign, text in (("-", SOURCE), ("+", EDITED)) for line in text.splitlines(True))
    patch = f"apply_patch <<'EOF'\n*** Begin Patch\n*** Update File: {file}\n@@\n{hunk}*** End Patch\nEOF"
    headers = 'env_http_headers = {X-AgSpec-Secret = "AGSPEC_SECRET"}'
    settings = [
        "analytics.enabled=false",
        "features.plugins=false",
        "model_provider=vllm",
        f'model_providers.vllm={{name = "vLLM", base_url = "{url}/v1", {headers}}}',
    ]
    flags = ["--skip-git-repo-check", "--sandbox", "workspace-write", "--model", "stand-in"]
    calls = [("exec_command", {"cmd": f"cat {file}"}), ("exec_command", {"cmd": patch})]
    return calls, ["exec", *(f"--config={setting}" for setting in settings), *flags, "Edit."], {}


def opencode(url, file):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "headers": {"X-AgSpec-Secret": "{env:AGSPEC_SECRET}"}},
        "models": {"stand-in": {"limit": {"context": 32768, "output": 1000}}},
    }
    variables = {
        "OPENCODE_CONFIG_CONTENT": json.dumps({"provider": {"vllm": provider}}),
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
    }
    calls = [
        ("read", {"filePath": file}),
        ("edit", {"filePath": file, "oldString": SOURCE, "newString": EDITED}),
    ]
    return calls, ["run", "--model", "vllm/stand-in", "--title", "Edit", "Edit."], variables


@pytest.fixture(scope="module")
def server():
    # They send no temperature, and this build of vLLM gets no drafts for sampled requests.
    flags = "--override-generation-config", '{"temperature": 0}'
    with tempfile.TemporaryDirectory(prefix="agspec-") as name, servers.serving(Path(name), *flags) as running:
        yield running


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("client", [claude, codex, opencode])
def test_its_run_is_one_session_and_its_edit_is_drafted_from_the_file(server, folder, monkeypatch, client, wrapped):
    for name in list(filter(THEIR_VARIABLES.match, os.environ)):
        monkeypatch.delenv(name)
    (folder / "headers.py").write_text(SOURCE)
    calls, arguments, variables = client(server.url, str(folder / "headers.py"))
    shell = {claude: ("Bash", "command"), codex: ("exec_command", "cmd"), opencode: ("bash", "command")}[client]
    calls[:0] = [(shell[0], {shell[1]: f"echo {number}", "description": "Count."}) for number in range(17)]
    server.script([*(servers.tool_call(*call) for call in calls), "Done."])
    command = [environment_of("clis") / "node_modules/.bin" / client.__name__, *arguments]
    before = server.sidecar.status()
    accepted = server.sidecar.accepted(engine_pb2.CORPUS_WORKSPACE)

    run(command, folder, server.sidecar.socket, wrapped=wrapped, PWD=str(folder), **variables)

    assert (folder / "headers.py").read_text() == EDITED
    assert server.sidecar.accepted(engine_pb2.CORPUS_WORKSPACE) >= accepted + 20
    after = server.sidecar.status()
    assert (after.requests - before.requests, after.untagged_requests) == (20, 0)
    assert after.sessions == before.sessions + 1
