import json

import pytest

from harness import SOURCE, eventually, model_server
from harness.model_server import Line
from harness.scaffolds import BIG_FILE, EDITED, START, check_draft, check_tags, environment_of, run

pytestmark = [pytest.mark.scaffolds, pytest.mark.short]

SCRIPT = [
    Line("Look.", "bash", {"command": "cd src && sed -n 2,5p big.py"}),
    Line("Edit.", "bash", {"command": f"cat > new.py <<'EOF'\n{EDITED}EOF"}, probe=START),
    Line("Done.", "bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}),
]
BATCH = """
import sys
from pathlib import Path
from minisweagent.config import get_config_from_spec
from minisweagent.run.benchmarks import swebench
from minisweagent.run.benchmarks.utils.batch_progress import RunBatchProgressManager

config = get_config_from_spec("mini.yaml")
config["agent"].pop("mode", None)
config["environment"]["environment_class"] = "local"
config["model"]["model_name"] = "hosted_vllm/m"
for name in ("one", "two"):
    task = {"instance_id": name, "problem_statement": "edit", "image_name": "none"}
    swebench.process_instance(task, Path("out"), config, RunBatchProgressManager(2))
"""


@pytest.fixture
def project(folder):
    (folder / "src").mkdir()
    # A file that begins like this would end the run, if it were read as it is.
    (folder / "src/big.py").write_text(f"COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT\n{BIG_FILE}")
    return folder


def test_mini_drafts_its_edit_from_lines_that_it_never_saw(project, sidecar):
    command = [environment_of("mini") / "bin/mini", "-m", "hosted_vllm/m", "-t", "edit", "-y", "--exit-immediately"]
    with model_server.serving(SCRIPT, sidecar.stubs) as (url, heard):
        result = run([*command, "-o", "run.json"], project, sidecar.socket, HOSTED_VLLM_API_BASE=url)
    (secret,) = check_tags(heard, ["main"] * 3)
    trajectory = (project / "run.json").read_text()
    assert json.loads(trajectory)["info"]["exit_status"] == "Submitted"
    assert secret not in trajectory
    assert (project / "new.py").read_text() == EDITED
    assert SOURCE.splitlines()[0] not in json.dumps(heard[1].body)
    assert ("no sidecar answers" in result.stderr) == (sidecar.stubs is None)
    if sidecar.stubs:
        check_draft(heard[1])
        eventually(lambda: sidecar.stubs.status().sessions == 0)


@pytest.mark.parametrize("sidecar", ["alive"], indirect=True)
def test_the_batch_runner_gives_each_task_a_session(project, sidecar):
    with model_server.serving(SCRIPT * 2, sidecar.stubs) as (url, heard):
        run([environment_of("mini") / "bin/python", "-c", BATCH], project, sidecar.socket, HOSTED_VLLM_API_BASE=url)
    assert len(check_tags(heard, ["main"] * 6)) == 2
    check_draft(heard[4])


def test_only_calls_to_the_users_own_server_are_tagged(folder):
    program = """
import json, sys
from agspec_adapters.scaffolds.run import Run
print(json.dumps([Run().tag_for(model, given, "main") != given for model, given in json.loads(sys.argv[1])]))
"""
    own = [
        ("openai/m", {}),
        ("hosted_vllm/m", {"api_base": "http://gpu-3:8000"}),
        ("m", {"custom_llm_provider": "openai"}),
    ]
    own += [("hosted_vllm/m", {"base_url": "https://llm.example.com/v1"})]
    vendors = [(name, {}) for name in ("claude-haiku-4-5", "anthropic/claude-haiku-4-5", "deepseek/deepseek-chat")]
    vendors += [(name, {"api_base": "https://api.example.org/v1"}) for name in ("openai/m", "hosted_vllm/m")]
    vendors += [("openai/m", {"fallbacks": ["anthropic/claude-haiku-4-5"]})]
    command = [environment_of("mini") / "bin/python", "-c", program, json.dumps(own + vendors)]
    variables = {"OPENAI_API_BASE": "http://127.0.0.1:9/v1", "AGSPEC_SERVERS": "llm.example.com"}
    result = run(command, folder, folder / "nobody.sock", wrapped=False, **variables)
    assert json.loads(result.stdout.splitlines()[-1]) == [True] * len(own) + [False] * len(vendors)


def test_an_environment_that_is_not_known_to_be_thread_safe_is_never_read_from(project):
    program = """
import types
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel
from agspec_adapters import mini
class Stateful:
    def execute(self, action, **options): ...
for environment in (LocalEnvironment(), Stateful()):
    mini._start(agent := types.SimpleNamespace(model=LitellmModel(model_name="hosted_vllm/m"), env=environment))
    print(bool(agent.model._agspec.shell))
"""
    result = run(
        [environment_of("mini") / "bin/python", "-c", program], project, project / "nobody.sock", wrapped=False
    )
    assert result.stdout.split()[-2:] == ["True", "False"]
