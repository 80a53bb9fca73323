import copy
import gzip
import json
from dataclasses import replace

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agspec_core.offline import logs as readers
from agspec_core.offline.logs import workload
from agspec_core.offline.trajectory import Call, Input, ToolCall, tokenize
from agspec_core.text.views import File, shown_in
from agspec_proto.files.text import FileError, read_text
from harness import ROOT, SOURCE, logs

EXPECTED = (
    Call("main", (Input(logs.TASK),), logs.THOUGHT, (ToolCall("bash", logs.ARGUMENTS),), fresh=True),
    Call("main", (Input(SOURCE),), logs.ANSWER),
)
TRACES = ROOT.parent / "shared" / "traces"
needs_traces = pytest.mark.skipif(not TRACES.is_dir(), reason="the public trajectories are not here")


def texts(calls):
    """Without what the sidecar is sent."""
    return tuple(
        replace(call, inputs=tuple(Input(each.text) for each in call.inputs if each.text), files=()) for call in calls
    )


def files_of(call):
    shown = (each for result in call.results for each in shown_in(result.text, result.command, result.path))
    return (*call.files, *(file for each in shown for file in each.files))


def lines(records, **options):
    return "".join(json.dumps(record, ensure_ascii=False, **options) + "\n" for record in records)


def rewritten(value):
    """With unknown keys everywhere, and each text as a list of parts."""
    if isinstance(value, list):
        return [rewritten(item) for item in value]
    if not isinstance(value, dict) or "gts" in value:  # verl's texts are always strings.
        return value
    listed = {key: logs.parts(value[key]) for key in ("content", "output") if isinstance(value.get(key), str)}
    return (
        {
            key: item if key in ("arguments", "args", "input", "state") else rewritten(item)
            for key, item in value.items()
        }
        | listed
        | {"x": [1]}
    )


SAVED = {
    "plain": lambda records: lines(records).encode(),
    "gzip": lambda records: gzip.compress(lines(records).encode()),
    "bom and crlf": lambda records: lines(records).replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda records: lines(records).replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda records: ("\n" + lines(records).replace("\n", "\n \n")).encode(),
    "indented, no last newline": lambda records: lines(records, indent=2).strip().encode(),
    "lists and unknown keys": lambda records: lines(rewritten(records)).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", logs.FORMATS)
def test_every_format_however_saved_gives_the_same_calls(tmp_path, name, saved):
    (tmp_path / "log").write_bytes(SAVED[saved](logs.FORMATS[name]))
    (trajectory,) = readers.read(tmp_path / "log")
    assert texts(trajectory.calls) == EXPECTED
    assert files_of(trajectory.calls[1]) == (File("headers.py", SOURCE),)
    assert trajectory.unread == ()


def test_mini_swe_agent_1_shows_observations_as_user_messages(tmp_path):
    def session(code):
        seen = f"<returncode>{code}</returncode>\n<output>\n{SOURCE}</output>"
        turns = [logs.TASK, f"```bash\n{logs.COMMAND}\n```", seen, "Done."]
        messages = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(turns)]
        return readers.read(logs.write(tmp_path / "a.traj.json", [{"messages": messages}]))[0]

    assert files_of(session(0).calls[1]) == (File("headers.py", SOURCE),)
    assert files_of(session(1).calls[1]) == ()


def test_an_openhands_folder_is_one_session_and_parallel_actions_are_one_call(tmp_path):
    events = copy.deepcopy(logs.OPENHANDS)
    events[2]["llm_response_id"] = "r1"
    events.insert(3, events[2] | {"thought": [], "tool_call_id": "c2"})
    for number, event in enumerate(events, 8):  # Past 9, names no longer sort as numbers do.
        logs.write(tmp_path / "abc" / "events" / f"event-{number}-x.json", [event])
    logs.write(tmp_path / "abc" / "base_state.json", [{"agent": {"llm": {"model": "openai/Qwen3-Coder"}}}])
    (trajectory,) = readers.load([tmp_path], pytest.fail)
    assert [len(call.tool_calls) for call in trajectory.calls] == [2, 0]
    assert texts(trajectory.calls)[1] == EXPECTED[1]
    assert trajectory.tool_call_style == "xml"


def test_interleaved_rollouts_in_a_request_log_stay_apart(tmp_path):
    other = {"messages": logs.MESSAGES[:1], "choices": [{"message": {"content": "No."}}]}
    path = logs.write(tmp_path / "a.jsonl", [logs.exchange(1), other, logs.exchange(3)])
    assert [len(trajectory.calls) for trajectory in readers.read(path)] == [2, 1]


@pytest.mark.parametrize("ending", ["  \n", "  \r\n", "  \r", "  \r\r\n", "\n"])
def test_each_aider_attempt_is_a_session(tmp_path, ending):
    own = [
        "> Models: gpt-4o with diff edit format",
        "#### Fix it",
        "#### please",
        "> 9 prompt tokens, 2 completion tokens",
    ]
    attempt = f"\n# aider chat started at 2024-05-21\n\n{ending.join(own)}{ending}\n=======\n>>>>>>> REPLACE\n\n"
    (tmp_path / "chat.md").write_bytes(f"{attempt}> Applied{ending}\nDone.\n{attempt}".encode())
    first, second = readers.read(tmp_path / "chat.md")
    assert (first.model, len(second.calls)) == ("gpt-4o", 1)
    assert texts(first.calls) == (
        Call("main", (Input("Fix it\nplease"),), "=======\n>>>>>>> REPLACE", fresh=True),
        Call("main", (Input("Applied"),), "Done."),
    )


@pytest.mark.parametrize("newline", ["\r", "\r\n", "\r\r\n"])
def test_blank_lines_survive_any_line_end(tmp_path, newline):
    (tmp_path / "text").write_bytes("a\n\nb\n".replace("\n", newline).encode())
    assert read_text(tmp_path / "text") == "a\n\nb\n"


GOOD = json.dumps(logs.workload()).encode()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (GOOD + b"\n\n" + GOOD[:99], ":3: invalid JSON at column"),
        (GOOD + b'\n{"calls": 5}', ":2: 'calls' must be a list, not a whole number"),
        (GOOD + b'\n{"cals": []}', ":2: this entry is of no known kind"),
        (b'{"messages": [{"content": "x"}]}', ":1: message 1: 'role' is missing"),
        (b'{"messages": [{"role": "user", "content": "x"}]}', ": holds no replies"),
        (b'\n{"name": "caf\xe9"}', ": not UTF-8 or UTF-16 text"),
        (gzip.compress(GOOD)[:-20], ": damaged gzip data"),
        (b'{"schema_version": "ATIF-v1.2", "steps": [{"source": "Agent"}]}', ":1: step 1: 'source' must be"),
        (b'{"kind": "Reply", "source": "agent", "llm_message": {}}', ":1: an event of the unknown kind 'Reply'"),
        (b"a,b\n1,2\n", ":1: not a log of a known kind"),
        (b"", ":1: is empty"),
        (b"[" * 100_000, ":1: the JSON is nested too deeply"),
        (b'{"messages": ' + b"7" * 5000 + b"}", ":1: a number in the JSON has too many digits"),
        (
            json.dumps([logs.MESSAGES[1] | {"tool_calls": [{"name": "a", "arguments": "[" * 99_000}]}]).encode(),
            ":1: a tool call's arguments are nested",
        ),
        (b"INFO [logger.py:7] Received request a: params: None.", ": is vLLM's log, but lacks the text"),
        (b'{"input": null, "output": "a", "gts": 1, "step": 1}', ":1: 'input' is missing"),
        (b'{"type": "say", "sessionId": "s", "message": {}}', ": holds no replies of a model, but entries of the"),
        (b"PAR1 and no more", ": damaged Parquet data"),
    ],
    ids=range(18),
)
def test_a_broken_file_gets_its_name_line_and_cause(tmp_path, data, message):
    (tmp_path / "bad.jsonl").write_bytes(data)
    with pytest.raises(FileError) as caught:
        readers.read(tmp_path / "bad.jsonl")
    assert str(caught.value).startswith(f"{tmp_path / 'bad.jsonl'}{message}")


def test_in_a_folder_a_broken_file_is_reported_and_skipped(tmp_path):
    logs.write(tmp_path / "deep" / "good.JSONL", [logs.workload()])
    for name in ("bad.traj", "README.md", "run.log", "plot.png", ".git/x.json"):
        logs.write(tmp_path / name, []).write_text("[oops")
    skipped = []
    assert len(readers.load([tmp_path], skipped.append)) == 1
    named = [str(tmp_path / name) for name in ("README.md", "bad.traj", "plot.png", "run.log")]
    assert [str(error).partition(":")[0] for error in skipped] == named


def test_several_paths_count_each_reply_once_and_skip_a_broken_one(tmp_path):
    more = {"type": "assistant", "uuid": "new", "message": {"content": "And more."}}
    paths = [logs.write(tmp_path / "a.jsonl", logs.CLAUDE_CODE[:5]), logs.write(tmp_path / "bad.jsonl", [{"calls": 5}])]
    paths += [logs.write(tmp_path / "resumed.jsonl", [*logs.CLAUDE_CODE[:5], more]), paths[0]]
    skipped = []
    first, resumed = readers.load(paths, skipped.append)
    assert (len(first.calls), [call.output for call in resumed.calls], len(skipped)) == (1, ["And more."], 1)
    assert logs.THOUGHT in "".join(each.text for each in resumed.calls[0].inputs)


@pytest.mark.parametrize("has_responses", [True, False])
def test_a_request_log_whose_history_is_rewritten_counts_each_reply_once(tmp_path, has_responses):
    history, records, replies = [], [], [f"This is my reply to turn {number}." for number in range(6)]
    for number, text in enumerate([*replies, None][: 7 - has_responses]):
        request = {"messages": [{"role": "system", "content": f"Call {number}."}, logs.MESSAGES[0], *history]}
        records.append(
            {"request": request}
            | ({"response": {"choices": [{"message": {"content": text}}]}} if has_responses else {})
        )
        history = [each | {"content": "[cleared]"} if each["role"] == "user" else each for each in history]
        history += [{"role": "assistant", "content": text}, {"role": "user", "content": f"result {number}"}]
    calls = [call for each in readers.read(logs.write(tmp_path / "a.jsonl", records)) for call in each.calls]
    assert [call.output for call in calls] == replies
    assert {f"result {number}" for number in range(5)} <= {each.text for call in calls for each in call.results}


def test_atif_counts_what_a_model_wrote_in_this_run_and_its_subagents(tmp_path):
    def step(text, **more):
        return {"source": "agent", "message": text, **more}

    child = {"trajectory_id": "c", "steps": [{"source": "user", "message": "Look."}, step("child")]}
    steps = [
        step("copied", is_copied_context=True),
        step(
            "first", metrics={"a": 1}, observation={"results": [{"subagent_trajectory_ref": [{"trajectory_id": "c"}]}]}
        ),
        step("second", llm_call_count=1),
        step("dispatched", llm_call_count=0),
    ]
    record = {"schema_version": "ATIF-v1.7", "steps": steps, "subagent_trajectories": [child]}
    (trajectory,) = readers.read(logs.write(tmp_path / "a.json", [record]))
    assert [(call.role, call.output) for call in trajectory.calls] == [
        ("main", "first"),
        ("sub-agent", "child"),
        ("main", "second"),
    ]


def test_atif_without_metrics_joins_a_tool_call_to_the_text_that_announces_it(tmp_path):
    said = {"source": "agent", "message": "I will."}
    called = {"source": "agent", "message": "Executed bash c1", "tool_calls": [{"function_name": "bash"}]}
    steps = [said, called, called, said, said, {"source": "user", "message": "Go on."}, called]
    (trajectory,) = readers.read(logs.write(tmp_path / "a.json", [{"schema_version": "ATIF-v1.5", "steps": steps}]))
    replies = [(call.output, len(call.tool_calls)) for call in trajectory.calls]
    assert replies == [("I will.", 1), ("", 1), ("I will.", 0), ("I will.", 0), ("", 1)]


@pytest.mark.parametrize("name", logs.FORMATS)
def test_every_format_keeps_its_calls_when_written_as_a_workload(tmp_path, name):
    (logged,) = readers.read(logs.write(tmp_path / "log", logs.FORMATS[name]))
    (written,) = readers.read(logs.write(tmp_path / "workload", [workload.entry_of(logged)]))
    assert written == replace(logged, is_style_stated=True)


def test_parquet_rows_read_as_json_rows_do(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"messages": logs.MESSAGES}] * 2), tmp_path / "a.parquet")
    assert [texts(each.calls) for each in readers.load([tmp_path], pytest.fail)] == [EXPECTED] * 2


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(bytes(1 << 24)) * 4000)
    with pytest.raises(FileError, match="unpacks to more than 512 MiB"):
        readers.read(tmp_path / "a.jsonl.gz")


def places(value):
    """Each container in a JSON value, with each of its keys."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


@given(st.sampled_from(list(logs.FORMATS)), st.data())
def test_a_value_of_the_wrong_type_anywhere_is_an_error_or_harmless(tmp_path_factory, tokenizer, name, data):
    records = json.loads(json.dumps(logs.FORMATS[name]))
    found = list(places(records))
    container, key = found[data.draw(st.integers(0, len(found) - 1))]
    container[key] = data.draw(st.sampled_from([None, 5, 0.5, True, "", "\ud800", [], [5], [[]], {}, {"a": None}]))
    path = tmp_path_factory.getbasetemp() / "mutated.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    try:
        trajectories = readers.read(path)
    except FileError as error:
        assert str(error).startswith(str(path))
        return
    for trajectory in trajectories:
        assert tokenize(trajectory, tokenizer).token_count > 0
        assert f"{trajectory.id}{trajectory.model}{trajectory.calls[0].role}.".encode()


def test_tool_calls_are_spelled_as_the_model_writes_them():
    call = ToolCall("edit", '{"path": "é.py", "range": [1, 2]}')
    assert (
        call.spelled("json")
        == '\n<tool_call>\n{"name": "edit", "arguments": {"path": "é.py", "range": [1, 2]}}\n</tool_call>'
    )
    assert call.spelled("xml") == (
        "\n<tool_call>\n<function=edit>\n<parameter=path>\né.py\n</parameter>\n"
        "<parameter=range>\n[1, 2]\n</parameter>\n</function>\n</tool_call>"
    )


@needs_traces
@pytest.mark.parametrize(
    ("name", "calls", "model"),
    [
        ("swe-agent/pydata__xarray-4695.traj.gz", [22], "openrouter/deepseek/deepseek-v3.2"),  # 11 were retried.
        ("swe-agent/pydicom__pydicom-1458.traj.gz", [12], ""),
        ("mini-swe-agent/pydicom__pydicom-1256.traj.json.gz", [49], "deepseek/deepseek-chat"),
        ("atif/trajectory.json.gz", [63], "claude-opus-4-6"),  # Its 127 agent steps have 63 token counts.
    ],
)
def test_real_logs_give_their_calls_and_files(name, calls, model):
    trajectories = readers.read(TRACES / "native" / name)
    assert ([len(each.calls) for each in trajectories], trajectories[0].model) == (calls, model)
    assert any(map(files_of, trajectories[0].calls))


@needs_traces
def test_a_real_log_gives_the_same_tokens_as_its_copy_in_the_workload(tokenizer):
    (native,) = readers.read(TRACES / "native" / "swe-agent" / "pydata__xarray-6992.traj.gz")
    workload = readers.read(TRACES / "workloads" / "swe-agent" / "eval.jsonl.gz")
    converted = next(each for each in workload if each.id == "pydata__xarray-6992")
    assert [call.output for call in tokenize(native, tokenizer).calls] == [
        call.output for call in tokenize(converted, tokenizer).calls
    ]
    assert sum(tokenize(each, tokenizer).token_count for each in workload) == 100_684
