import json

import pytest

from agspec_proto.chat.requests import Request
from agspec_proto.chat.results import NewResults, Result
from agspec_proto.chat.turns import turns_of
from harness import SOURCE

ASK = [{"role": "user", "content": "Fix it."}]
CAT = [
    {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "bash", "arguments": '{"command": "cat a.py"}'}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": SOURCE},
]


@pytest.mark.parametrize(
    ("body", "results"),
    [
        ({"messages": ASK + CAT}, [Result(SOURCE, "cat a.py")]),
        (
            {"messages": [*ASK, CAT[0], CAT[1] | {"content": json.dumps({"returncode": 1, "output": "no"})}]},
            [Result("no", "! cat a.py")],
        ),
        (
            {"messages": [*ASK, {"role": "assistant", "content": "ls"}, {"role": "user", "content": "a.py"}]},
            [Result("a.py", ":")],
        ),
        (
            {
                "messages": [
                    {
                        "role": "assistant",
                        "content": [{"type": "tool_use", "id": "1", "name": "Read", "input": {"file_path": "a"}}],
                    },
                    {
                        "role": "user",
                        "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"text": "x"}]}],
                    },
                ]
            },
            [Result("x", path="a")],
        ),
        (
            {
                "input": [
                    {
                        "type": "function_call",
                        "call_id": "1",
                        "name": "shell",
                        "arguments": '{"command": ["sh", "-lc", "ls"]}',
                    },
                    {
                        "type": "function_call_output",
                        "call_id": "1",
                        "output": "Exit code: 0\nWall time: 1\nOutput:\nx",
                    },
                    {"type": "custom_tool_call", "call_id": "2", "name": "apply_patch", "input": "*** Begin Patch"},
                    {"type": "custom_tool_call_output", "call_id": "2", "output": "Success."},
                ]
            },
            [Result("x", "ls"), Result("Success."), Result("*** Begin Patch")],
        ),
    ],
)
def test_tool_results_are_found_in_each_api(body, results):
    assert NewResults().take(*Request.of(body).conversations) == results


@pytest.mark.parametrize(
    "cut",
    [
        json.dumps({"returncode": 0, "output_head": "one\n", "output_tail": "two\n", "elided_chars": 9}),
        "<returncode>0</returncode>\n<output_head>\none\n</output_head>\n<output_tail>\ntwo\n</output_tail>",
    ],
)
def test_the_head_and_tail_of_a_long_output_are_results(cut):
    turns = turns_of([*ASK, CAT[0], CAT[1] | {"content": cut}])
    assert NewResults().take(turns) == [Result("one\n", "cat a.py"), Result("two\n", "cat a.py")]


def test_a_user_turn_is_a_result_also_where_there_are_tool_calls():
    assert NewResults().take(turns_of([*ASK, CAT[0], {"role": "user", "content": SOURCE}])) == [Result(SOURCE, ":")]


def test_a_result_is_new_once_but_a_second_equal_one_is_new_too():
    results = NewResults()
    assert [len(results.take(turns_of(ASK + CAT * count))) for count in (1, 1, 2, 2)] == [1, 0, 1, 0]


def test_codex_tools_are_found_in_items_and_namespaces():
    namespace = {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "apply_patch"}]}
    for body in (
        {"input": [{"type": "additional_tools", "role": "developer", "tools": [namespace]}]},
        {"tools": [namespace]},
    ):
        request = Request.of(body)
        assert (request.tools, request.conversations) == (["apply_patch"], [[]])
