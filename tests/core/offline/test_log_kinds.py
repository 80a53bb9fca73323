"""What is particular to each kind of log. The samples are model-written."""

import copy
import json

import pytest

from agspec_core.offline import logs as readers
from agspec_proto.files.text import FileError
from harness import SOURCE, logs

ODD = {"type": "hologram", "frames": "What the model wrote."}
IMAGES = [{"type": "image_url", "image_url": {"url": "data:"}}, {"type": "image"}, {"type": "redacted_thinking"}]


@pytest.fixture
def read(tmp_path):
    return lambda records: readers.read(logs.write(tmp_path / "log.jsonl", records))


def reply(*parts):
    return {"role": "assistant", "content": [*logs.parts("Hello."), *parts]}


def answered(response):
    return [{"request": {"messages": logs.MESSAGES[:1]}, "response": response}]


def prompt(call):
    return [each.text for each in call.inputs if each.text]


HOLDERS = {
    "reply": lambda part: [{"messages": [reply(part)]}],
    "parts": lambda part: [{"messages": [{"role": "model", "parts": reply(part)["content"]}]}],
    "result": lambda part: [[{"role": "user", "content": [{"type": "tool_result", "content": [part]}]}, reply()]],
    "beside a result": lambda part: [[{"role": "user", "content": [{"type": "tool_result"}, part]}, reply()]],
    "response": lambda part: answered({"choices": [{"message": reply(part)}]}),
    "stream": lambda part: answered(
        [{"type": "content_block_start", "content_block": each} for each in reply(part)["content"]]
    ),
    "resent prompt": lambda part: [
        {"request": {"messages": [{"role": "user", "content": [part]}, *[reply()] * n]}, "response": reply()}
        for n in range(2)
    ],
    "claude code": lambda part: [{"type": "assistant", "sessionId": "s", "message": reply(part)}],
    "pi": lambda part: [logs.PI[0], {"type": "message", "message": reply(part)}],
    "gemini cli": lambda part: [logs.GEMINI_HEADER, logs.GEMINI[3] | {"content": reply(part)["content"]}],
    "atif": lambda part: [
        {"schema_version": "ATIF-v1.6", "steps": [{"source": "agent", "message": reply(part)["content"]}]}
    ],
    "openhands": lambda part: [{"kind": "MessageEvent", "source": "agent", "llm_message": reply(part)}],
    "langfuse": lambda part: [logs.generation(1, output=reply(part))],
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_unknown_part_is_named_once_and_an_image_is_not(read, holder):
    for part, unread in [(ODD, ("hologram",)), *((image, ()) for image in IMAGES)]:
        (trajectory,) = read(HOLDERS[holder](part))
        assert (trajectory.unread, trajectory.calls[0].output) == (unread, "Hello.")


@pytest.mark.parametrize(
    ("records", "kind"),
    [
        ([[reply({"executableCode": {"code": "1"}})]], "executableCode"),
        ([[reply({"type": "text", "text": {"value": "Hi."}})]], "text"),
        ([[reply() | {"toolCalls": [{"name": "bash"}]}]], "toolCalls"),
        ([[{"role": "assistant", "segments": ["Hi."]}]], "segments"),
        ([{"messages": [ODD, reply()]}], "hologram"),
        ([{"type": "response_item", "payload": item} for item in (reply(), ODD, reply())], "hologram"),
        ([{"messages": [{"info": {"role": "assistant"}, "parts": reply(ODD)["content"]}]}], "hologram"),
        ([logs.generation(1), logs.generation(3, type="LLM")], "LLM"),
        ([logs.generation(1), logs.generation(3, output=None)], "model call without its reply"),
    ],
)
def test_whatever_else_is_not_understood_is_named(read, records, kind):
    (trajectory,) = read(records)
    assert (trajectory.unread, len(trajectory.calls)) == ((kind,), 1)


@pytest.mark.parametrize(
    ("extra", "output", "unread"),
    [
        ({"response": {"choices": [{"message": {"content": "Oops."}}]}, "model_response": "Oops."}, "Oops.", ()),
        ({"response": {"object": "response", "output": [{"type": "message", **reply()}]}}, "Hello.", ()),
        ({"model_response": "Oops."}, "Oops.", ()),
        ({"response": "ModelResponse(id='1')"}, "", ("extra.response",)),
    ],
)
def test_minis_malformed_replies_are_calls(read, extra, output, unread):
    good = logs.MESSAGES[3] | {"extra": {"response": logs.exchange(3)["response"]}}
    (trajectory,) = read(
        [{"messages": [logs.MESSAGES[0], {"role": "user", "content": "Again.", "extra": extra}, good]}]
    )
    assert [(prompt(call), call.output) for call in trajectory.calls] == [
        ([logs.TASK], output),
        (["Again."], logs.ANSWER),
    ]
    assert trajectory.unread == unread


def test_pis_prompts_follow_its_branches_and_compactions(read):
    def said(id, parent, role):
        return {"type": "message", "id": id, "parentId": parent, "message": {"role": role, "content": id}}

    entries = [
        said("a", None, "user"),
        said("b", "a", "assistant"),
        said("c", "b", "user"),
        said("d", "c", "assistant"),
    ]
    entries += [said("e", "b", "user"), said("f", "e", "assistant")]
    entries += [{"type": "compaction", "id": "g", "parentId": "f", "summary": "g", "firstKeptEntryId": "e"}]
    (trajectory,) = read([logs.PI[0], *entries, said("h", "g", "assistant")])
    assert [("".join(prompt(call)), call.fresh, call.output) for call in trajectory.calls] == [
        ("a", True, "b"),
        ("c", False, "d"),
        ("abe", True, "f"),
        ("gef", True, "h"),
    ]


def test_history_that_gemini_cli_writes_again_is_no_call(read):
    kept = [logs.GEMINI[3], {"id": "9", "type": "gemini", "content": [{"text": logs.ANSWER}]}]
    (trajectory,) = read([*logs.GEMINI_LINES, {"$set": {"messages": kept}}])
    assert len(trajectory.calls) == 2


def test_qwen_codes_model_tells_its_spelling(read):
    records = copy.deepcopy(logs.QWEN_CODE)
    records[2]["model"] = "qwen3-coder-plus"
    assert read(records)[0].tool_call_style == "xml"


def test_otlps_structured_values_read_as_its_json_texts_do(read):
    def wrapped(value):
        if isinstance(value, dict):
            return {"kvlistValue": {"values": [{"key": key, "value": wrapped(each)} for key, each in value.items()]}}
        if isinstance(value, list):
            return {"arrayValue": {"values": list(map(wrapped, value))}}
        return {"stringValue": value} if isinstance(value, str) else {"intValue": str(value)}

    message = {"role": "assistant", "parts": [{"type": "tool_call", "name": "view", "arguments": {"line": 7}}]}
    attributes = wrapped({"gen_ai.input.messages": logs.GEN_AI[:1], "gen_ai.output.messages": [message]})
    (trajectory,) = read([{"spanId": "1", "attributes": attributes["kvlistValue"]["values"]}])
    assert json.loads(trajectory.calls[0].tool_calls[0].arguments) == {"line": 7}


@pytest.mark.parametrize(
    ("output", "replies", "results"),
    [
        ("Ask the user\nabout it.", ["Ask the user\nabout it."], []),
        ("No <tool_response> came.", ["No <tool_response> came."], []),
        ("One.\nuser\nTry again.\nassistant\nTwo.", ["One.", "Two."], ["Try again."]),
        ("One.<|im_end|>\n<|im_start|>user\nNo.<|im_end|>\n<|im_start|>assistant\nTwo.", ["One.", "Two."], ["No."]),
        ("A\n<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>B", ["A", "B"], ["1", "2"]),
        (f"<tool_call>ls</tool_call>user\n<tool_response>\n{SOURCE}", ["<tool_call>ls</tool_call>"], []),
    ],
)
def test_only_what_the_model_wrote_of_a_verl_rollout_counts(read, output, replies, results):
    (trajectory,) = read([{"input": "user\nGo.\nassistant\n", "output": output, "step": 1}])
    assert [call.output for call in trajectory.calls] == replies
    assert [each.text for call in trajectory.calls for each in call.results] == results


@pytest.mark.parametrize(
    "record",
    [
        {"speaker": "bot", "line": "Hi."},
        {"type": "say", "sessionId": "s"},
        logs.otlp(1, {"gen_ai.operation.name": "chat"}),
    ],
)
def test_a_refusal_says_how_to_get_a_log_that_works(read, record):
    with pytest.raises(FileError, match=r"the setting `record`.*ATIF"):
        read([record])
