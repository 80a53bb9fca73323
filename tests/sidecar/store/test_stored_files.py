import json
from array import array
from collections import Counter

import grpc
import pytest

from agspec_adapters import Session
from agspec_core.corpora.global_corpus import CorpusFile, write_corpus
from agspec_core.policies import adaptive
from agspec_core.policies.cost import LOADED
from agspec_core.policies.paper import PaperSettings
from agspec_core.policies.profile import ALL, Curve, Profile
from agspec_core.text.tokenizer import fingerprint, load_tokenizer, tokenizer_file
from agspec_proto.v1 import engine_pb2 as pb
from agspec_sidecar.store.state import State
from harness import SMOL, SOURCE
from harness.sidecars import in_process, paper

TEXT = list(range(100, 200))


@pytest.fixture
def corpus(folder, tokenizer):
    write_corpus(folder / "corpus", [tokenizer.encode(SOURCE)], tokenizer, "tekken")
    return CorpusFile(folder / "corpus")


def first_draft_len(sidecar, role, match_len, model="", then_accept=0):
    """Starts a request that copies TEXT, and goes on accepting drafts for some steps."""
    engine_id = sidecar.engine.RegisterEngine(pb.RegisterEngineRequest(model=model)).engine_id
    prompt = array("I", [*TEXT, 1, *TEXT[: match_len - 1]]).tobytes()
    sidecar.engine.StartRequest(pb.StartRequestRequest(engine_id=engine_id, role=role, prompt=prompt))
    row = {"engine_id": engine_id, "request_ids": [0], "max_draft_lens": [64], "finished": [0]}
    steps = [pb.StepRequest(**row, offsets=[0], token_counts=[1], verified_lens=[0], tokens=[TEXT[match_len - 1]])]
    if then_accept:
        tokens = TEXT[match_len : match_len + then_accept + 1]
        steps.append(
            pb.StepRequest(**row, offsets=[1], token_counts=[len(tokens)], verified_lens=[then_accept], tokens=tokens)
        )
    first, *_ = sidecar.engine.Step(iter(steps))
    return first.draft_lens[0]


def test_every_session_drafts_from_the_global_corpus(folder, tokenizer, corpus):
    with (
        in_process(folder, tokenizer, policy=adaptive.policy(None, corpus.index)) as sidecar,
        Session(sidecar.socket) as session,
    ):
        assert session.wait_indexed(30)
        draft = sidecar.draft(session.secret, "def parse_header")
        assert (draft.corpus, draft.text[:5]) == (pb.CORPUS_GLOBAL, "(line")


def test_an_engine_with_another_tokenizer_than_the_corpus_is_refused(folder, corpus):
    with in_process(folder, corpus=corpus) as sidecar, pytest.raises(grpc.RpcError, match="built with another"):
        sidecar.engine.RegisterEngine(pb.RegisterEngineRequest(hugging_face_json=tokenizer_file(SMOL).read_bytes()))


def test_caps_follow_the_engines_model_and_an_unknown_role_gets_the_shared_one(folder):
    def cap(length):
        return Curve.of(Counter({length: 1}), 24, 0.5)

    profile = Profile(LOADED, 0.5, {ALL: {ALL: cap(3)}, "big": {ALL: cap(5), "coder": cap(9)}})
    with in_process(folder, profile=profile, **paper()) as sidecar:
        asked = [("coder", "org/big"), ("stranger", "org/big"), ("coder", "other")]
        assert [first_draft_len(sidecar, role, 40, model) for role, model in asked] == [9, 5, 3]


def test_learned_scales_survive_a_restart(folder):
    with in_process(folder, **paper()) as sidecar:
        assert first_draft_len(sidecar, "coder", 10) == 10
        for _ in range(30):
            first_draft_len(sidecar, "coder", 1, then_accept=1)
        learned = first_draft_len(sidecar, "coder", 10)
    assert learned > 12
    assert json.loads((folder / "sidecar.state.json").read_text())["version"] == 2
    with in_process(folder, **paper()) as sidecar:
        assert (first_draft_len(sidecar, "coder", 10), first_draft_len(sidecar, "other", 10)) == (learned, 10)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"format": "agspec-state", "vers', "invalid JSON"),
        ('{"format": "agspec-state", "version": 3, "scales": {}}', "upgrade AgSpec"),
        ('{"format": "agspec-state", "version": 1, "scales": {"coder": NaN}}', "a number above 0"),
    ],
)
def test_a_state_file_that_cannot_be_read_is_reported_and_left_alone(folder, capsys, text, reason):
    (folder / "state").write_text(text)
    with in_process(folder, state=folder / "state", **paper()) as sidecar:
        assert first_draft_len(sidecar, "coder", 10, then_accept=10) == 10
    assert reason in capsys.readouterr().out
    assert (folder / "state").read_text() == text


@pytest.mark.parametrize("is_given", [True, False])
def test_a_profile_and_state_of_another_tokenizer_are_reported_and_left_alone(folder, capsys, tokenizer, is_given):
    profile = Profile(LOADED, 0.5, {ALL: {ALL: Curve.of(Counter({20: 1}), 24, 0.5)}}, fingerprint(tokenizer))
    for _ in range(2):
        with in_process(folder, tokenizer, profile=profile, **paper()) as sidecar:
            first_draft_len(sidecar, "coder", 1, then_accept=1)
    assert "another tokenizer" not in capsys.readouterr().out
    saved = (folder / "sidecar.state.json").read_bytes()

    with in_process(folder, load_tokenizer(SMOL) if is_given else None, profile=profile, **paper()) as sidecar:
        sidecar.engine.RegisterEngine(pb.RegisterEngineRequest(hugging_face_json=tokenizer_file(SMOL).read_bytes()))
        assert first_draft_len(sidecar, "other", 10, then_accept=10) == 10
    assert capsys.readouterr().out.count("another tokenizer") == 2
    assert (folder / "sidecar.state.json").read_bytes() == saved


def test_a_state_file_that_cannot_be_written_does_not_stop_the_sidecar(folder, capsys):
    (folder / "a file").touch()
    with in_process(folder, state=folder / "a file" / "state", **paper()) as sidecar:
        first_draft_len(sidecar, "coder", 10)
    assert "cannot be written" in capsys.readouterr().out


@pytest.mark.parametrize(("version", "role"), [(1, "sub-agent"), (2, "subagent")])
def test_files_of_version_1_get_todays_name_for_a_sub_agent(folder, version, role):
    Profile(LOADED, 0.1, {ALL: {ALL: Curve(20, 0, ()), "subagent": Curve(3, 0, ())}}).write(path := folder / "profile")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": version}))
    assert {name: curve.cap for name, curve in Profile.read(path).curves[ALL].items()} == {ALL: 20, role: 3}

    path.write_text(json.dumps({"format": "agspec-state", "version": version, "scales": {"subagent": 2.5}}))
    State(path, policy := PaperSettings().policy())
    assert {name: each.scale for name, each in policy.roles().items()} == {role: 2.5}
