import gc
import socket
import subprocess
import sys

import grpc

from agspec_adapters import Session
from agspec_adapters.client import outbox
from agspec_adapters.client.outbox import Event, Outbox
from agspec_proto.v1 import engine_pb2
from harness import SOURCE, about, eventually
from harness.sidecars import Stubs, in_process


def drafts(sidecar, session, context):
    try:
        return sidecar.draft(session.secret, context).text
    except grpc.RpcError:
        return ""


def test_what_the_agent_read_is_drafted_until_the_session_ends(sidecar):
    with Session(sidecar.socket, edit_format="diff", tool_call_format="raw") as session:
        session.open_file("a.py", SOURCE)
        session.edit_file("a.py", SOURCE.replace("colon", "comma"))
        session.tool_output(about("test") + " failed")
        session.tool_output(about("colour") + " red", command="cat b.txt")
        assert session.wait_indexed(30)
        assert drafts(sidecar, session, "a header needs a").startswith(" comma")
        assert drafts(sidecar, session, about("test")) == " failed"
        assert sidecar.draft(session.secret, "-    if not value:\n-").form == engine_pb2.FORM_MINUS
        assert sidecar.draft(session.secret, about("colour")).corpus == engine_pb2.CORPUS_WORKSPACE
        assert session.failures == {}
    eventually(lambda: sidecar.status().sessions == 0)


def test_files_reach_a_late_sidecar_and_a_restarted_one_unprompted(folder, tokenizer):
    with Session(Stubs(folder).socket) as session:
        session.open_file("a.py", about("colour") + " red")
        session.edit_file("a.py", about("colour") + " blue")
        assert not session.wait_indexed(0.05)
        for _ in range(2):
            with in_process(folder, tokenizer) as sidecar:
                eventually(lambda: drafts(sidecar, session, about("colour")) == " blue")


def test_a_sidecar_that_never_answers_blocks_nothing_and_the_queue_stays_bounded(folder):
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind(str(folder / "mute"))
        mute.listen()
        with Session(folder / "mute") as session:
            for number in range(outbox.MAX_EVENTS + 10):
                session.tool_output(f"output {number}")
            assert session.failures["event dropped"] == 10


def test_bad_input_is_counted_and_never_raised(sidecar, caplog):
    with Session(sidecar.socket, edit_format="unknown") as session:
        session.open_file("a.py", b"bytes")
        session.tool_output(None)
        session.open_file("big.py", "x" * (9 << 20))
        session.open_file("\udcff.py", f"half \udcff a pair. {about('rest')} text")
        assert session.tag({"extra_body": 5}) == {"extra_body": 5}
        assert session.wait_indexed(30)
        assert drafts(sidecar, session, about("rest")) == " text"
    session.open_file("late.py", SOURCE)
    assert not session.wait_indexed()
    assert session.failures == {
        "unknown format": 1,
        "event not sent": 2,
        "event dropped": 1,
        "call not tagged": 1,
    }
    assert "its text is bytes" in caplog.text


def test_tags_merge_into_the_callers_arguments_and_show_only_a_hash(sidecar):
    mine = {"n": 2, "extra_body": {"top_k": 5, "vllm_xargs": {"a": 1}}, "extra_headers": {"X-Team": "b"}}
    with Session(sidecar.socket) as session, Session(sidecar.socket) as other:
        assert session.tag(mine, role="coder") == {
            "n": 2,
            "extra_body": {
                "top_k": 5,
                "vllm_xargs": {"a": 1, "agspec_secret": session.secret, "agspec_role": "coder"},
            },
            "extra_headers": {"X-Team": "b", "X-Session-ID": session.id},
        }
        assert session.tag({"extra_headers": {"x-session-id": "mine"}})["extra_headers"] == {"x-session-id": "mine"}
        assert len({session.id, session.secret, other.secret}) == 3
    assert mine["extra_body"] == {"top_k": 5, "vllm_xargs": {"a": 1}}


def test_a_dropped_session_closes_itself(sidecar):
    session = Session(sidecar.socket)
    assert session.wait_indexed(30)
    del session
    gc.collect()
    eventually(lambda: sidecar.status().sessions == 0)


def test_a_process_that_forgets_to_close_exits_quietly_and_its_commands_see_no_noise(sidecar):
    program = f"""
import subprocess
from agspec_adapters import Session
session = Session({str(sidecar.socket)!r})
assert session.wait_indexed(30)
for _ in range(20):
    session.tool_output("text")
    subprocess.run("true", shell=True, start_new_session=True)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    eventually(lambda: sidecar.status().sessions == 0)


def test_a_full_outbox_gives_up_sent_events_before_unsent_events(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_CHARS", 10)
    box = Outbox()
    sent, second, third, fourth = (Event("file_opened", name, name * 4) for name in "abcd")
    box.put(sent)
    box.mark_sent(sent)
    assert [box.put(event) for event in (second, third, fourth)] == [0, 0, 1]
    box.resend()
    assert list(box.unsent) == [third, fourth]


def test_a_program_still_exits_if_a_finalizer_stops_its_child(sidecar):
    program = f"""
from agspec_adapters import Session
session = Session({str(sidecar.socket)!r})
import multiprocessing, time, weakref
child = multiprocessing.get_context("spawn").Process(target=time.sleep, args=[60])
child.start()
weakref.finalize(child, child.terminate)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=30)
