"""Sessions and the sidecar get over what a long day does to them, and say what they cannot."""

import random
import shutil

import pytest

from agspec_adapters import Session
from agspec_core.corpora.global_corpus import write_corpus
from agspec_core.text.tokenizer import load_tokenizer
from agspec_proto import lane
from agspec_proto.tags import Tags
from harness import SMOL, SOURCE, eventually, processes
from harness.stepping import tokens


def noise(count, seed):
    return random.Random(seed).choices(range(49_000), k=count)


def test_a_corpus_written_over_in_place_costs_only_its_drafts(folder):
    text = noise(200_000, 0)
    for name, words in (("live", text), ("new", text[:50])):
        write_corpus(folder / name, [tokens(words)], load_tokenizer(SMOL), SMOL)
    with processes.running(folder, "--corpus", folder / "live", "--idle-seconds", "1") as sidecar:
        assert any(sidecar.decode(Tags(), [1], text[-60:]))
        shutil.copyfile(folder / "new", folder / "live")
        sidecar.decode(Tags(), [1], text[-60:])
        assert "was written over" in eventually(lambda: sidecar.status().corpus_error)
        assert any(sidecar.decode(Tags(), text[:99], text[:99]))


def test_an_evicted_session_gets_its_files_back_with_its_next_request(folder):
    with processes.running(folder, "--max-memory", "256MiB") as sidecar, Session(sidecar.socket) as session:
        session.open_file("a.py", SOURCE)
        assert session.wait_indexed(30)
        for number in range(100):
            if not sidecar.status().evictions:
                # Sessions with only one request would be evicted ahead of the adapter's.
                for prompt in ([1], noise(150_000, number)):
                    sidecar.decode(Tags(f"{number:032}"), prompt, [5])
        assert not sidecar.draft(session.secret, "def parse_header").text
        sidecar.decode(Tags(session.secret), [1], [5])
        eventually(lambda: sidecar.draft(session.secret, "def parse_header").text.startswith("(line"))


def test_a_session_at_its_limit_goes_on_taking_files(folder):
    with processes.running(folder, "--max-session-memory", "2MiB") as sidecar, Session(sidecar.socket) as session:
        for number in range(60):
            session.edit_file(f"{number}.txt", " ".join(map(str, noise(500, number))))
        session.edit_file("a.py", SOURCE)
        assert session.wait_indexed(30)
        status = sidecar.status()
        assert (status.refused_events, status.evictions["session size"] > 0) == (0, True)
        assert status.index_bytes <= 2 << 20
        assert sidecar.draft(session.secret, "def parse_header").text.startswith("(line")


@pytest.mark.parametrize(("limit", "late", "reason"), [(0, 0, "no room"), (8, 1, "too late"), (8, 0, "")])
def test_status_says_why_drafts_have_stopped(folder, limit, late, reason):
    with processes.running(folder) as sidecar:
        sidecar.connection.start_request(0, Tags(), [1])
        for offset in range(50):
            sidecar.connection.transport.send(
                lane.Step(1, [0], [offset], [1], [0], [limit], [0], [offset], late_steps=late)
            )
            sidecar.connection.transport.receive(30)
        stopped = sidecar.status().drafts_stopped
        assert (reason in stopped, bool(stopped)) == (True, bool(reason))
