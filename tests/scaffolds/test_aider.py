import subprocess

import pytest

from agspec_core.text.forms import Form, render
from agspec_proto.v1 import engine_pb2 as pb
from harness import SOURCE, model_server
from harness.model_server import Line
from harness.scaffolds import EDITED, REST, START, check_draft, check_tags, environment_of, run

pytestmark = pytest.mark.scaffolds

REPLACE = f"a.py\n```\n<<<<<<< SEARCH\n{SOURCE}=======\n{EDITED}>>>>>>> REPLACE\n```\n"
ADDED = "".join(f"+{line}" for line in EDITED.splitlines(keepends=True))
UDIFF = f"```diff\n--- a.py\n+++ a.py\n@@ ... @@\n{render(SOURCE, Form.MINUS)}{ADDED}```\n"
FLAGS = "--model hosted_vllm/m --yes-always --no-stream --no-check-update --no-show-model-warnings --no-auto-lint"


def aider(folder, sidecar, script, *flags):
    (folder / "a.py").write_text(SOURCE)
    for arguments in (
        "init -q",
        "config user.name test",
        "config user.email test@example.invalid",
        "add a.py",
        "commit -qm a",
    ):
        subprocess.run(["git", *arguments.split()], cwd=folder, check=True)
    command = [environment_of("aider") / "bin/aider", *FLAGS.split(), "--map-tokens=0", "-m", "edit", "a.py", *flags]
    with model_server.serving(script, sidecar.stubs) as (url, heard):
        run(command, folder, sidecar.socket, HOSTED_VLLM_API_BASE=url)
    assert (folder / "a.py").read_text() == EDITED
    return heard


def test_the_architect_the_editor_and_the_commit_share_a_session(folder, sidecar):
    script = [Line("Change the message."), Line(REPLACE, probe=START), Line("Change a message")]
    heard = aider(folder, sidecar, script, "--architect", "--editor-edit-format", "editor-diff")
    assert len(check_tags(heard, ["architect", "editor", "commit"])) == 1
    if sidecar.stubs:
        check_draft(heard[1], pb.FORM_RAW, f" ValueError{REST}")


@pytest.mark.parametrize("sidecar", ["alive"], indirect=True)
@pytest.mark.parametrize("form", [Form.SPACE, Form.MINUS])
def test_a_udiff_is_drafted_from_the_prefixed_forms(folder, sidecar, form):
    start, _, rest = render(SOURCE, form).partition(" ValueError")
    heard = aider(folder, sidecar, [Line(UDIFF, probe=start)], "--edit-format", "udiff", "--no-auto-commits")
    check_tags(heard, ["main"])
    check_draft(heard[0], form, f" ValueError{rest}")
