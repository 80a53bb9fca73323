"""Real git repositories, with model-written logs."""

import json
import subprocess
from dataclasses import replace

import pytest

import convert_sources as sources
from agspec_core.offline import logs as readers
from agspec_proto.errors import UserError
from harness import ROOT, logs

TASKS = "abcdef"
BY_MD5 = "acdfbe"


def git(folder, *arguments):
    options = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", folder, *options, *arguments], text=True).strip()


@pytest.fixture
def recipe(tmp_path):
    for task in TASKS:
        logs.write(tmp_path / "origin/runs" / task / "log.json", [logs.MESSAGES])
    git(tmp_path / "origin", "init", "-q")
    git(tmp_path / "origin", "add", ".")
    git(tmp_path / "origin", "commit", "-qm", "Add logs")
    source = sources.Source("owner/origin", git(tmp_path / "origin", "rev-parse", "HEAD"), "pull/1/head")
    return sources.Recipe(source, r"runs/(.+)/log\.json", len(TASKS), len(TASKS), sources.read_log)


def converted(tmp_path, recipe):
    sources.convert({"one": recipe}, tmp_path, tmp_path / "out")
    return [readers.read(tmp_path / f"out/one/{part}.jsonl.gz") for part in ("history", "eval")]


def test_the_named_commit_is_read_whatever_is_checked_out(tmp_path, recipe):
    (expected,) = readers.read(tmp_path / "origin/runs/a/log.json")
    git(tmp_path / "origin", "rm", "-rq", "runs")
    git(tmp_path / "origin", "commit", "-qm", "Remove logs")
    assert [each.calls for part in converted(tmp_path, recipe) for each in part] == [expected.calls] * len(TASKS)


def test_a_third_is_history_and_a_smaller_sample_moves_no_task(tmp_path, recipe):
    for most, expected in ((6, [BY_MD5[:2], BY_MD5[2:]]), (3, [BY_MD5[0], BY_MD5[2:4]])):
        parts = converted(tmp_path, replace(recipe, sessions=most))
        assert ["".join(each.id for each in part) for part in parts] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"repository": "owner/other"}, "git clone https://github.com/owner/other"),
        ({"commit": "1" * 40}, "lacks the commit 1111.* fetch origin pull/1/head"),
    ],
)
def test_a_wrong_clone_is_refused_with_its_remedy_before_anything_is_written(tmp_path, recipe, change, message):
    wrong = replace(recipe, source=replace(recipe.source, **change))
    with pytest.raises(UserError, match=message):
        sources.convert({"one": recipe, "two": wrong}, tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_partial_clone_is_refused_and_not_completed(tmp_path, recipe):
    git(tmp_path / "origin", "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "-q", "--no-checkout", "--filter=blob:none", (tmp_path / "origin").as_uri(), "partial")
    with pytest.raises(UserError, match="partial"):
        converted(tmp_path, replace(recipe, source=replace(recipe.source, repository="owner/partial")))


def test_a_log_at_the_size_limit_is_left_out(tmp_path, recipe):
    recipe = replace(recipe, max_bytes=(tmp_path / "origin/runs/a/log.json").stat().st_size)
    with pytest.raises(UserError, match="has 0 of a workload's 6 logs"):
        converted(tmp_path, recipe)


def step(role, text, tool=None, args="{}"):
    calls = tool and [{"name": tool, "args": args}]
    return {"role": role, "text": text, "reasoning": None, "toolCalls": calls, "observation": tool, "tokens": None}


def test_a_teams_roles_follow_its_prompts_and_reports(tmp_path):
    planner, executor, _ = sources.ROLES
    steps = [
        *(step("user", planner), step("agent", "Plan.", "save_plan")),
        *(step("user", executor), step("agent", "Work.", "run"), step("agent", "Report.")),
        step("agent", "Done."),
    ]
    calls = sources.read_team(logs.write(tmp_path / "run.json", [{"steps": steps}])).calls
    assert [(call.role, call.fresh, [each.text for each in call.inputs]) for call in calls] == [
        ("planner", True, [planner]),
        ("executor", True, ["save_plan", executor]),
        ("executor", False, ["run"]),
        ("planner", False, ["Report."]),
    ]


def test_runs_are_told_apart_by_their_tools(tmp_path):
    def kept(*steps):
        path = logs.write(tmp_path / "run.json", [{"steps": steps}])
        return bool(sources.read_terminus(path)), bool(sources.read_codex(path))

    typing = [step("agent", "", "bash_command")] * min(sources.TERMINUS_REPLIES)
    assert kept(*typing) == (True, False)
    assert kept(step("agent", "", "exec_command", json.dumps({"cmd": "*** Begin Patch"}))) == (False, True)
    assert kept(*typing[1:]) == kept(*typing * 11) == kept(step("agent", "", "exec_command")) == (False, False)


def test_the_docs_name_every_source_and_commit():
    page = (ROOT / "docs/benchmarks.md").read_text()
    for each in sources.RECIPES.values():
        assert f"https://github.com/{each.source.repository}" in page
        assert each.source.commit in page
