from array import array

import grpc
import pytest

from agspec_adapters import Session
from agspec_proto.lineage.joining import Rule
from agspec_proto.v1 import engine_pb2, sessions_pb2
from harness import SOURCE, eventually
from harness.sidecars import in_process

GROUP, OTHER_GROUP = "c7f1a94e03bd6285", "5e08d3b7a1c9f462"
CONTEXT = "def parse_header(line"


def write(sidecar, tokenizer, tags, text):
    """One request that writes `text`, with the tags of a call."""
    engine = sidecar.engine
    engine_id = engine.RegisterEngine(engine_pb2.RegisterEngineRequest()).engine_id
    start = {"secret": tags["agspec_secret"], "group": tags.get("agspec_group", ""), "prompt": bytes(array("I", [1]))}
    engine.StartRequest(engine_pb2.StartRequestRequest(engine_id=engine_id, **start))
    tokens = tokenizer.encode(text)
    row = dict.fromkeys(["request_ids", "offsets", "verified_lens", "max_draft_lens"], (0,))
    step = engine_pb2.StepRequest(engine_id=engine_id, token_counts=[len(tokens)], finished=[1], tokens=tokens, **row)
    next(engine.Step(iter([step])))


def test_a_group_keeps_one_copy_of_a_file_until_its_last_member_ends(sidecar):
    members = [Session(sidecar.socket, group=GROUP) for _ in range(3)]
    counts = []
    for member in members:
        member.open_file("a.py", SOURCE)
        assert member.wait_indexed()
        counts.append(sidecar.status().indexed_tokens)
    assert counts == [counts[0]] * 3

    members[0].close()
    members[1].close()
    eventually(lambda: sidecar.status().sessions == 1)
    assert sidecar.draft(members[2].secret, CONTEXT).text
    members[2].close()
    eventually(lambda: sidecar.status().sessions == 0)
    with Session(sidecar.socket, group=GROUP) as late:
        assert late.wait_indexed()
        assert sidecar.status().indexed_tokens == 0


def test_only_members_draft_from_a_members_output(sidecar, tokenizer):
    writer, member, rival, loner = (Session(sidecar.socket, group=group) for group in (GROUP, GROUP, OTHER_GROUP, None))
    write(sidecar, tokenizer, writer.tag()["extra_body"]["vllm_xargs"], SOURCE)
    assert all(session.wait_indexed() for session in (member, rival, loner))
    assert sidecar.draft(member.secret, CONTEXT).text.startswith("):")
    assert not sidecar.draft(rival.secret, CONTEXT).text
    assert not sidecar.draft(loner.secret, CONTEXT).text


def test_an_open_session_cannot_be_moved_into_a_group_by_a_request(sidecar, tokenizer):
    with Session(sidecar.socket) as loner, Session(sidecar.socket, group=GROUP) as member:
        assert loner.wait_indexed() and member.wait_indexed()
        write(sidecar, tokenizer, {"agspec_secret": loner.secret, "agspec_group": GROUP}, SOURCE)
        assert not sidecar.draft(member.secret, CONTEXT).text


def test_members_are_routed_together(folder):
    first, second = (Session(folder / "none", group=GROUP).tag()["extra_headers"] for _ in range(2))
    assert first == second
    assert GROUP not in str(first)


@pytest.mark.parametrize("one_team", [False, True])
def test_a_typed_name_makes_a_group_only_for_one_team(folder, tokenizer, one_team):
    with in_process(folder, tokenizer, rule=Rule(one_team)) as sidecar:
        writer, member = (Session(sidecar.socket, group="django__django-11099") for _ in range(2))
        write(sidecar, tokenizer, writer.tag()["extra_body"]["vllm_xargs"], SOURCE)
        assert member.wait_indexed()
        assert bool(sidecar.draft(member.secret, CONTEXT).text) == one_team
        assert dict(sidecar.status().ignored_groups) == ({} if one_team else {"typed": 1})


@pytest.mark.parametrize("deletes", [False, True])
def test_a_members_edit_leaves_the_others_their_version(folder, tokenizer, deletes):
    start, edited = SOURCE.partition(" colon")[0], SOURCE.replace("colon", "separator")
    with in_process(folder, tokenizer) as sidecar:
        editor, reader = members = [Session(sidecar.socket, group=GROUP) for _ in range(2)]
        for member in members:
            member.open_file("a.py", SOURCE)
            assert member.wait_indexed()
        editor.delete_file("a.py") if deletes else editor.edit_file("a.py", edited)
        assert editor.wait_indexed()
        assert sidecar.draft(reader.secret, start).text.startswith(" colon")
        assert deletes or sidecar.draft(editor.secret, start).text.startswith(" separator")


def test_a_short_group_is_refused(sidecar):
    with pytest.raises(grpc.RpcError, match="a group is a secret"):
        sidecar.sessions.OpenSession(sessions_pb2.OpenSessionRequest(secret="s" * 32, group="task-1"))
    with Session(sidecar.socket, group="task-1") as session:
        assert session.wait_indexed()
        assert session.failures == {"group ignored": 1}
