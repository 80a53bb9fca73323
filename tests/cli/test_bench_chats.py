"""What `agspec bench` asks a model that writes freely."""

from agspec_cli.bench import chats
from agspec_core.offline.trajectory import Call, Input, ToolCall, Trajectory

CALLS = ToolCall("read", '{"path": "a.py", "line": 3}'), ToolCall("patch", "*** not JSON")
SESSION = Trajectory(
    "id",
    "model",
    "json",
    (
        Call("main", (Input("Fix it."),), "Looking.", CALLS),
        Call("main", (Input("x = 1"), Input("Done."), Input("Hurry.")), "Fixed."),
    ),
)


def test_the_tools_are_those_that_the_session_called():
    found = {each["function"]["name"]: each["function"]["parameters"]["properties"] for each in chats.tools(SESSION)}
    assert found == {
        "read": {"path": {"type": "string"}, "line": {"type": "integer"}},
        "patch": {"input": {"type": "string"}},
    }


def test_each_call_gets_its_result():
    _, (_, reply, *results) = chats.chats(SESSION, with_tools=True)
    assert [each["tool_call_id"] for each in results] == [each["id"] for each in reply["tool_calls"]]
    assert [reply["content"], *(each["content"] for each in results)] == ["Looking.", "x = 1", "Done.\n\nHurry."]


def test_a_template_without_tools_still_gets_all_the_text():
    _, (_, reply, results) = chats.chats(SESSION, with_tools=False)
    assert reply == {"role": "assistant", "content": SESSION.written(SESSION.calls[0])}
    assert results == {"role": "user", "content": "x = 1\n\nDone.\n\nHurry."}
