"""SWE-agent has no release on PyPI. Set SWEAGENT_PYTHON to a Python that has its source, and AgSpec."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agspec_proto.v1 import engine_pb2
from harness import SOURCE, eventually, model_server
from harness.model_server import Line
from harness.scaffolds import BIG_FILE, EDITED, REST, START, check_draft, check_tags, run

pytestmark = pytest.mark.scaffolds

PYTHON = Path(os.environ.get("SWEAGENT_PYTHON") or sys.executable)


@pytest.fixture
def source(folder):
    """A copy that keeps its state in the test's folder. The original takes /root for its own."""
    find = "import importlib.util as u; print(u.find_spec('sweagent').origin)"
    found = subprocess.run([PYTHON, "-c", find], capture_output=True, text=True)
    if found.returncode:
        pytest.skip("sweagent is not importable")
    for name in ("sweagent", "tools", "config"):
        shutil.copytree(Path(found.stdout.strip()).parents[1] / name, folder / "source" / name)
    (folder / "source/trajectories").mkdir()
    (folder / "home").mkdir()
    (folder / "home/.bashrc").touch()
    for path in (folder / "source").rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            path.write_bytes(path.read_bytes().replace(b"/root", os.fsencode(folder / "home")))
    (folder / "source/tools/edit_anthropic/install.sh").write_text("true\n")
    return folder / "source"


def test_each_attempt_of_a_batch_is_a_session_that_its_reviewer_shares(folder, source, sidecar):
    files = [folder / f"{name}.txt" for name in ("one", "two")]
    script = []
    for path in files:
        path.write_text(BIG_FILE.replace("        ", "\t"))  # The editor shows, and matches, spaces.
        edit = {"command": "str_replace", "path": str(path), "old_str": SOURCE, "new_str": EDITED}
        script += [
            Line("Look.", "str_replace_editor", {"command": "view", "path": str(path), "view_range": [1, 5]}),
            Line("Edit.", "str_replace_editor", edit, probe=START),
            Line("Done.", "bash", {"command": "exit"}),
            Line("Score: 9"),
        ]
    sandbox = {"deployment": {"type": "local"}, "post_startup_commands": [f"rm -rf {folder}/home/tools"]}
    tasks = [
        {
            "env": sandbox,
            "problem_statement": {"type": "text", "text": "edit", "id": path.stem},
        }
        for path in files
    ]
    (folder / "tasks.json").write_text(json.dumps(tasks))
    with model_server.serving(script, sidecar.stubs) as (url, heard):
        limits = {"per_instance_cost_limit": 0, "total_cost_limit": 0}
        model = {"name": "openai/m", "api_base": url, "api_key": "none", **limits}
        bundles = [{"path": f"tools/{name}"} for name in ("registry", "edit_anthropic")]
        templates = {"system_template": "Help.", "instance_template": "{{problem_statement}}"}
        reviewer = {"traj_formatter": {}, "n_sample": 1, **templates}
        loop = {"type": "score", "accept_score": 5, "max_attempts": 1, "cost_limit": 9, "model": model}
        agent = {"model": model, "templates": templates, "tools": {"bundles": bundles}}
        retry = {"type": "retry", "agent_configs": [agent], "retry_loop": loop | {"reviewer_config": reviewer}}
        (folder / "config.yaml").write_text(json.dumps({"agent": retry}))
        flags = "--config config.yaml --instances.type expert_file --instances.path tasks.json --output_dir out"
        command = [PYTHON.with_name("sweagent"), "run-batch", *flags.split(), "--raise_exceptions", "true"]
        run(command, folder, sidecar.socket, PYTHONPATH=str(source), PATH=f"{PYTHON.parent}:{os.environ['PATH']}")

    secrets = check_tags(heard, ["main", "main", "main", "reviewer"] * 2)
    assert len(secrets) == 2
    assert all(EDITED in path.read_text() for path in files)
    saved = "".join(path.read_text() for path in (folder / "out").rglob("*") if path.suffix in (".traj", ".yaml"))
    assert "Edit." in saved
    assert not any(secret in saved for secret in secrets)
    if sidecar.stubs:
        for request in (heard[1], heard[5]):
            check_draft(request, engine_pb2.FORM_RAW, f" ValueError{REST}")
        eventually(lambda: sidecar.stubs.status().sessions == 0)
