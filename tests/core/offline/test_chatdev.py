"""The sample is model-written, after ChatDev's `log_visualize`."""

import pytest

from agspec_core.offline import logs as readers
from agspec_proto.files.text import FileError

CODE = "main.py\n```python\nrows = [[1]]\n\nprint(rows)\n```"
ENTRIES = [
    "System: **[chatting]**\n\n| **model_type** | ModelType.GPT_4 |",
    "Reviewer: **[Start Chat]**\n\n[You code.]\n\nWrite it.",
    "**[OpenAI_Usage_Info Receive]**\nprompt_tokens: 7",
    f"Programmer: **Programmer<->Reviewer on : Coding, turn 0**\n\n[You review.]\n\n{CODE}",
    "Reviewer: **Programmer<->Reviewer on : Coding, turn 0**\n\n[You code.]\n\nAgain.",
    "Programmer: **Programmer<->Reviewer on : Coding, turn 1**\n\n[You review.]\n\n<INFO> Finished",
    "**[Seminar Conclusion]**:\n\n <INFO> Finished",
    "Reviewer: **[Start Chat]**\n\n[You write.]\n\nDocument it.",
    "Programmer: **Programmer<->Reviewer on : Manual, turn 0**\n\n[You review.]\n\nRun it.",
]


def read(tmp_path, entries, newline="\n"):
    text = "".join(f"[2023-25-08 09:36:04 INFO] {entry}\n\n" for entry in entries)
    (tmp_path / "a.log").write_text(text, newline=newline)
    (trajectory,) = readers.read(tmp_path / "a.log")
    return trajectory


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_each_reply_follows_its_own_system_prompt_and_its_phases_chat(tmp_path, newline):
    trajectory = read(tmp_path, ENTRIES, newline)
    assert (trajectory.model, trajectory.unread) == ("GPT_4", ())
    assert all(call.fresh for call in trajectory.calls)
    assert [
        (call.role, [each.text for each in call.inputs if each.text], call.output) for call in trajectory.calls
    ] == [
        ("Programmer", ["You code.", "Write it."], CODE),
        ("Reviewer", ["You review.", "Write it.", CODE], "Again."),
        ("Programmer", ["You code.", "Write it.", CODE, "Again."], "<INFO> Finished"),
        ("Programmer", ["You write.", "Document it."], "Run it."),
    ]


@pytest.mark.parametrize("last", [ENTRIES[-1].partition("review.")[0], ENTRIES[-1].replace(" ", "\xa0")])
def test_a_damaged_message_is_named(tmp_path, last):
    trajectory = read(tmp_path, [*ENTRIES[:-1], last])
    assert (len(trajectory.calls), trajectory.unread) == (3, ("malformed message",))


def test_a_log_without_a_reply_is_refused(tmp_path):
    with pytest.raises(FileError, match="holds no replies"):
        read(tmp_path, ENTRIES[:3])
