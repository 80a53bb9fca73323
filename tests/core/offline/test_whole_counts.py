"""Logs as they are really kept give the replies of a clean one. The samples are model-written."""

import gzip
import importlib
import json
import sys

import pytest

from agspec_core.offline import logs as readers
from harness import logs

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
LINES = [json.dumps(logs.workload(f"Answer {number}.", str(number))) + "\n" for number in range(3)]


def answers(folder, on_skip=pytest.fail):
    return [each.calls[-1].output for each in readers.load([folder], on_skip)]


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("log.jsonl.1", bytes),
        ("log.jsonl.2026-05-01", bytes),
        ("log.jsonl-20260501.gz", gzip.compress),
        ("log.jsonl.zst", zstd.compress),
    ],
)
def test_rotated_and_packed_logs_are_read(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack("".join(LINES).encode()))
    assert answers(tmp_path) == ["Answer 0.", "Answer 1.", "Answer 2."]


def test_a_zstd_log_that_is_cut_short_is_named(tmp_path):
    (tmp_path / "good.jsonl").write_text(LINES[0])
    (tmp_path / "cut.jsonl.zst").write_bytes(zstd.compress(LINES[1].encode())[:-9])
    skipped = []
    assert answers(tmp_path, skipped.append) == ["Answer 0."]
    assert "cut.jsonl.zst: damaged Zstandard data" in str(skipped[0])


@pytest.mark.parametrize("torn", range(3))
def test_a_torn_line_costs_that_line_only(tmp_path, torn):
    lines = [line[:200] + "\n" if number == torn else line for number, line in enumerate(LINES)]
    (tmp_path / "log.jsonl").write_text("".join(lines))
    skipped = []
    assert answers(tmp_path, skipped.append) == [f"Answer {number}." for number in range(3) if number != torn]
    assert [str(each).partition(": ")[0] for each in skipped] == [f"{tmp_path / 'log.jsonl'}:{torn + 1}"]


def test_sub_agents_that_ran_at_once_read_as_if_they_ran_in_turn(tmp_path):
    def run(agent):
        messages = [{"role": role, "content": f"{role} {n} of {agent}"} for n in "12" for role in ("user", "assistant")]
        common = {"session_id": "s", "parent_tool_use_id": agent}
        return [{"type": each["role"], "message": each} | common for each in messages]

    def calls(records):
        (trajectory,) = readers.read(logs.write(tmp_path / "log.jsonl", records))
        return [([each.text for each in call.inputs], call.output) for call in trajectory.calls]

    mixed = calls([record for pair in zip(run("a"), run("b"), strict=True) for record in pair])
    assert mixed == calls(run("a") + run("b"))
    assert [output for _, output in mixed] == [f"assistant {n} of {agent}" for agent in "ab" for n in "12"]


def test_a_built_in_call_of_the_responses_api_counts(tmp_path):
    call = {"type": "apply_patch_call", "call_id": "c", "operation": {"type": "update_file", "diff": "-old\n+new"}}
    record = {"request": {"input": "Fix it."}, "response": {"output": [call]}}
    (trajectory,) = readers.read(logs.write(tmp_path / "log.jsonl", [record]))
    assert json.loads(trajectory.calls[0].tool_calls[0].arguments) == call["operation"]


def test_an_error_of_aiders_own_is_no_reply(tmp_path):
    lines = ["# aider chat started at 2026-05-01 10:00:00", "", "#### Fix it.  ", "", "Done.", ""]
    lines += ["> Applied edit to a.py  ", "> litellm.APIError: the server said", "this on a second line  ", ""]
    (tmp_path / "history.md").write_text("\n".join(lines))
    (trajectory,) = readers.read(tmp_path / "history.md")
    assert [call.output for call in trajectory.calls] == ["Done."]
