import pytest

from agspec_core.offline import logs
from harness import SOURCE, eventually, recording_app


@pytest.fixture
def record(folder, sidecar, monkeypatch):
    monkeypatch.setenv("AGSPEC_SOCKET", str(sidecar.socket))
    monkeypatch.setenv("AGSPEC_RECORD", str(folder / "record"))
    return folder / "record"


def text_of(record):
    return "".join(path.read_text() for path in sorted(record.iterdir()))


def test_replay_reads_what_was_served(record):
    with recording_app.serving() as app:
        messages = []
        for number, reply in enumerate(["First.", SOURCE]):
            messages.append({"role": "user", "content": f"Turn {number}."})
            body = {"messages": messages, "metadata": {"say": reply}, "stream": bool(number)}
            app.client.post("chat/completions", json=body, headers={"X-Session-ID": "a", "Authorization": "Bearer key"})
            messages.append({"role": "assistant", "content": reply})
        secret = app.tags["agspec_secret"]
        app.client.post(
            "chat/completions", json=body | {"metadata": {"say": "Off the record."}}, headers={"X-AgSpec-Off": "1"}
        )
        eventually(lambda: text_of(record).count("\n") == 2)
    (trajectory,) = logs.load([record], pytest.fail)
    assert [call.output for call in trajectory.calls] == ["First.", SOURCE]
    assert not any(each in text_of(record) for each in (secret, "Bearer", "Off the record"))
    assert {path.stat().st_mode & 0o077 for path in [record, *record.iterdir()]} == {0}


def test_the_oldest_calls_make_room(record, monkeypatch):
    monkeypatch.setenv("AGSPEC_RECORD_SIZE", "1MiB")
    with recording_app.serving() as app:
        for number in range(40):
            messages = [{"role": "user", "content": "word " * 10_000}]
            app.client.post("chat/completions", json={"messages": messages, "metadata": {"say": f"Reply {number}."}})
        eventually(lambda: any("Reply 39." in path.read_text() for path in sorted(record.iterdir())[-1:]))
    assert 1 << 19 < len(text_of(record)) <= 1 << 20
    assert "Reply 0." not in text_of(record)
