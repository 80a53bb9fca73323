"""The recipes of docs/agents.md, as they are written, against real vLLM with an API key."""

import contextlib
import json
import os
import re
import shlex
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from harness import BIN, SOURCE, routers, servers
from harness.scaffolds import EDITED, environment_of, run

pytestmark = [pytest.mark.scaffolds, pytest.mark.vllm]

KEY = "the-key-of-the-server"
FIRST_CALLS = 6  # A router that spread them at random would pass once in 256 runs.
# No account or setting of whoever runs the tests may reach these programs.
THEIR_VARIABLES = re.compile(r"ANTHROPIC_|CLAUDE|CODEX_|OPENAI_|OPENCODE_|CONTINUE_|HOSTED_VLLM_|XDG_")
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "1000",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "CONTINUE_CLI_ENABLE_TELEMETRY": "0",
    "CONTINUE_METRICS_ENABLED": "0",
}
FILES = {"toml": "home/.codex/config.toml", "json": "opencode.json", "yaml": "home/.continue/config.yaml"}


class Run(NamedTuple):
    arguments: str
    """They follow the recipe's command, so that it runs one task without a terminal."""
    replies: list[str]


def with_tools(shell_tool, command_key, *calls):
    counting = [(shell_tool, {command_key: f"echo {n}", "description": "Count."}) for n in range(FIRST_CALLS)]
    return [*(servers.tool_call(*call) for call in [*counting, *calls]), "Done."]


def runs(file):
    hunk = "".join(sign + line for sign, text in (("-", SOURCE), ("+", EDITED)) for line in text.splitlines(True))
    patch = f"apply_patch <<'EOF'\n*** Begin Patch\n*** Update File: {file}\n@@\n{hunk}*** End Patch\nEOF"
    edit = {"file_path": file, "old_string": SOURCE, "new_string": EDITED}
    codex_settings = "--config analytics.enabled=false --config features.plugins=false"
    return {
        "Claude Code": Run(
            "-p Edit. --allowedTools Read,Edit,Bash",
            with_tools("Bash", "command", ("Read", {"file_path": file}), ("Edit", edit)),
        ),
        "Codex": Run(
            f"{codex_settings} exec --skip-git-repo-check --sandbox workspace-write Edit.",
            with_tools("exec_command", "cmd", *(("exec_command", {"cmd": each}) for each in (f"cat {file}", patch))),
        ),
        "opencode": Run(
            "run --title Edit Edit.",
            with_tools(
                "bash",
                "command",
                ("read", {"filePath": file}),
                ("edit", {"filePath": file, "oldString": SOURCE, "newString": EDITED}),
            ),
        ),
        "Continue": Run(
            "--auto -p Edit.",
            with_tools(
                "Bash", "command", ("Read", {"filepath": file}), ("Write", {"filepath": file, "content": EDITED})
            ),
        ),
        "aider": Run(
            "--edit-format whole --yes-always --no-git --no-check-update --no-show-model-warnings --no-auto-lint "
            f"-m Edit. {shlex.quote(file)}",
            [f"headers.py\n```\n{EDITED}```"] * 9,  # Its examples are assistant's turns too.
        ),
        "mini-swe-agent": Run(
            "-t Edit. -y --exit-immediately",
            with_tools(
                "bash",
                "command",
                ("bash", {"command": f"cat {file}"}),
                ("bash", {"command": f"cat > {file} <<'EOF'\n{EDITED}EOF"}),
                ("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}),
            ),
        ),
    }


@pytest.fixture(scope="module")
def server():
    # They send no temperature, and this build of vLLM gets no drafts for sampled requests.
    flags = "--override-generation-config", json.dumps({"temperature": 0}), "--api-key", KEY
    with tempfile.TemporaryDirectory(prefix="agspec-") as name, servers.serving(Path(name), *flags) as running:
        yield running


@pytest.mark.parametrize("has_router", [False, True])
@pytest.mark.parametrize("agent", runs(""))
def test_a_run_is_one_session_on_one_replica_and_its_edit_is_drafted(server, folder, monkeypatch, agent, has_router):
    for name in list(filter(THEIR_VARIABLES.match, os.environ)):
        monkeypatch.delenv(name)
    (folder / "headers.py").write_text(SOURCE)
    arguments, replies = runs(str(folder / "headers.py"))[agent]
    server.script(replies)
    programs = (
        BIN,
        environment_of("clis") / "node_modules/.bin",
        *(environment_of(each) / "bin" for each in ("aider", "mini")),
    )
    variables = QUIET | {"PATH": ":".join([*map(str, programs), os.environ["PATH"]]), "VLLM_API_KEY": KEY}
    before = server.sidecar.status()
    accepted = server.sidecar.accepted()

    with contextlib.ExitStack() as stack:
        replicas = dict(stack.enter_context(routers.relay(server.port)) for _ in range(2))
        url = routers.start_router(stack, replicas, KEY) if has_router else next(iter(replicas))
        blocks = {
            language: text.replace("http://127.0.0.1:8000", url).replace("MODEL", "stand-in")
            for language, text in routers.code_blocks("agents.md", agent).items()
        }
        for language in blocks.keys() & FILES.keys():
            (folder / FILES[language]).parent.mkdir(parents=True, exist_ok=True)
            (folder / FILES[language]).write_text(blocks[language])
        command = ["bash", "-c", f"{blocks['sh'].strip()} {arguments}"]
        run(command, folder, folder / "no sidecar here.sock", wrapped=False, PWD=str(folder), **variables)

    assert (folder / "headers.py").read_text() == EDITED
    assert server.sidecar.accepted() >= accepted + 30
    assert [bool(posts) for posts in replicas.values()].count(True) == 1
    after = server.sidecar.status()
    assert after.untagged_requests == before.untagged_requests
    assert after.sessions <= before.sessions + 1
