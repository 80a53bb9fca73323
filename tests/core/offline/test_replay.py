import json
import logging
import random
from dataclasses import replace

import pytest

from agspec_adapters import Session
from agspec_adapters.engine.connection import Connection
from agspec_adapters.failures import Failures
from agspec_core.corpora.live import Corpus
from agspec_core.offline import logs as readers
from agspec_core.offline.replay import peer
from agspec_core.offline.replay.lab import Lab
from agspec_core.offline.replay.labels import LABELS
from agspec_core.offline.replay.player import Player
from agspec_core.offline.replay.score import NO_DRAFT, Totals, Verification, verify
from agspec_core.offline.trajectory import Call, Input, Trajectory, tokenize
from agspec_core.policies.cost import LIGHT, LOADED
from agspec_core.policies.paper import settings_for
from agspec_core.policies.profile import ALL, Profile
from agspec_proto import lane
from agspec_proto.files.text import FileError
from agspec_proto.tags import Tags
from agspec_proto.v1.engine_pb2 import RegisterEngineRequest
from harness import SOURCE, logs
from harness.sidecars import in_process
from harness.stepping import SUFFIX_INDEXES


@pytest.fixture
def words(tokenizer):
    """Seeded prose in which no token comes twice."""
    vocabulary = [word for token in range(5000, 40_000) if (word := tokenizer.decode([token]))[1:].isalpha()]
    vocabulary = [word for word in vocabulary if word[0] == " " and word.isascii()]
    random.Random(0).shuffle(vocabulary)
    return lambda count: "".join(vocabulary.pop() for _ in range(count))


def record(tokenizer, *calls, model="m"):
    return tokenize(Trajectory("t", model, "json", calls), tokenizer)


def test_a_step_accepts_the_agreeing_prefix_and_writes_the_last_token_itself():
    assert verify([2, 9, 4], [1, 2, 3, 4, 5], 1) == Verification(3, 1, 0)
    assert verify([2, 3, 4], [1, 2, 3], 1) == Verification(3, 1, 0)


def test_the_modelled_speed_up_charges_for_every_drafted_token():
    totals = Totals.of([NO_DRAFT, Verification(10, 7, 1), Verification(10, 0, 1)])
    assert (totals.tokens, totals.longest_draft, totals.speedup(LOADED)) == (10, 10, 10 / (3 + 0.1 * 20))


@pytest.mark.parametrize("policy", LABELS)
def test_no_policy_sees_the_future_and_each_copies_what_it_has_seen(tokenizer, words, policy):
    if policy.startswith("suffix") and not peer.is_installed():
        pytest.skip("`make test` installs the peer")
    text = words(300)
    history = [record(tokenizer, Call("main", (), text))]
    novel = record(tokenizer, Call("main", (Input(words(50)),), words(300)))
    copy = record(tokenizer, Call("main", (Input(text),), text))
    unseen, seen = (Lab(Player(tokenizer), [each], history * 2).run(policy, LOADED).totals() for each in (novel, copy))
    assert (unseen.tokens, unseen.accepted) == (301, 0)
    assert (seen.tokens, seen.accept_len > 4, seen.longest_draft <= 24) == (301, True, True)


@pytest.mark.skipif(not peer.is_installed(), reason="`make test` installs the peer")
def test_the_peer_drafts_as_it_does_when_called_the_way_vllm_calls_it(tokenizer):
    from arctic_inference.suffix_decoding import SuffixDecodingCache

    chance = random.Random(0)

    def shuffled():
        return "".join(chance.choices(SOURCE.splitlines(keepends=True), k=8))

    calls = [Call(chance.choice("ab"), (Input(shuffled()),), shuffled(), fresh=n % 4 == 0) for n in range(12)]
    episodes = [record(tokenizer, *calls[:8]), record(tokenizer, *calls[8:])]
    cache, expected = SuffixDecodingCache(max_tree_depth=24), []
    for number, call in enumerate(call for each in episodes for call in each.calls):
        cache.start_request(number, call.prompt.tolist())
        output, position, step = call.output.tolist(), 0, NO_DRAFT
        while position < len(output):
            expected.append(step)
            cache.add_active_response(number, output[position : position + step.accepted + 1])
            position += step.accepted + 1
            step = verify(cache.speculate(number, [*call.prompt, *output[:position]], 24).token_ids, output, position)
        cache.stop_request(number)
    assert list(Lab(Player(tokenizer), episodes).run("suffix-decoding", LOADED).steps()) == expected


def test_sessions_are_isolated_but_the_history_serves_them_all(tokenizer, words):
    session = record(tokenizer, Call("main", (), words(100)))
    assert Lab(Player(tokenizer), [session] * 2).run("paper", LIGHT).totals().accepted == 0
    by_corpus = Lab(Player(tokenizer), [session], [session] * 2).run("paper", LIGHT).by_corpus()
    assert by_corpus[Corpus.GLOBAL].accepted > 80


@pytest.mark.parametrize("index_kind", SUFFIX_INDEXES)
def test_replay_takes_the_very_steps_that_the_sidecar_gives(tmp_path, folder, tokenizer, index_kind):
    answer = SOURCE.replace("name", "key") + SOURCE
    (trajectory,) = readers.read(logs.write(tmp_path / "log", [logs.workload(answer)]))
    episode = tokenize(trajectory, tokenizer)
    served = []
    with (
        in_process(
            folder, tokenizer, index_kind=index_kind, policy=settings_for(LOADED, profiled=False).policy()
        ) as sidecar,
        Session(sidecar.socket, tool_call_format="json") as session,
    ):
        connection = Connection(sidecar.engine_socket, RegisterEngineRequest(), Failures(logging.getLogger()))
        for number, call in enumerate(episode.calls):
            for file in call.call.files:
                session.open_file(file.path, file.text)
                session.tool_output(file.text)
            assert session.wait_indexed(30)
            connection.start_request(number, Tags(session.secret, "main"), call.prompt)
            output, position, step = call.output.tolist(), 0, NO_DRAFT
            while position < len(output):
                served.append(step)
                written = output[position : position + step.accepted + 1]
                done = int(position + len(written) == len(output))
                row = [number], [position], [len(written)], [step.drafted], [64], [done]
                connection.transport.send(lane.Step(1, *row, written))
                drafts, position = connection.transport.receive(10), position + len(written)
                step = verify(drafts.tokens, output, position, drafts.corpora[0])
        connection.close()
    assert list(Lab(Player(tokenizer, index_kind), [episode]).run("paper", LOADED).steps()) == served
    assert Totals.of(served).accepted > 50


class TestProfile:
    @pytest.fixture
    def sessions(self, tokenizer, words):
        """A copier repeats its prompt. A writer repeats single words from it, in no order."""

        def session(model):
            text = words(600)
            shuffled = "".join(f" {word}" for word in sorted(text.split())[:100])
            copier, writer = Call("copier", (Input(text),), text * 3), Call("writer", (), shuffled)
            return record(tokenizer, copier, writer, model=model)

        return [session("org/Big") for _ in range(4)]

    def test_each_role_gets_its_own_cap_and_others_the_shared_one(self, tokenizer, sessions):
        profile = Lab(Player(tokenizer), sessions).profile(LOADED)
        caps = {role: curve.cap for role, curve in profile.curves_for("/models/big").items()}
        assert (caps["copier"], caps["writer"]) == (24, 1)
        assert profile.curves_for("/models/big") is profile.curves["org/Big"]
        assert profile.curves_for("unknown") is profile.curves[ALL]

    def test_one_agent_gets_one_shared_cap(self, tokenizer, sessions):
        alone = [replace(each, calls=each.calls[:1]) for each in sessions]
        assert list(Lab(Player(tokenizer), alone).profile(LOADED).curves["org/Big"]) == [ALL]

    def test_a_session_is_left_out_of_the_corpus_it_is_measured_against(self, tokenizer, words):
        shared = words(100)
        sessions = [record(tokenizer, Call("main", (), shared + words(1000))) for _ in range(2)]
        curve = Lab(Player(tokenizer), sessions).profile(LOADED).curves[ALL][ALL]
        assert curve.steps == 2 * 4  # The shared 100 tokens, 25 a step. Its own would add 40.

    def test_it_survives_its_file_and_a_bad_one_says_why(self, tmp_path, tokenizer, sessions):
        profile, path = Lab(Player(tokenizer), sessions).profile(LIGHT), tmp_path / "profile.json"
        profile.write(path)
        assert Profile.read(path) == profile
        good = json.loads(path.read_text())
        for change, message in [
            ({"version": 3}, "upgrade AgSpec"),
            ({"format": "agspec-state"}, "not an AgSpec profile"),
            ({"models": {"*": {"*": {"cap": 0}}}}, "must be from 1"),
            ({"models": {}}, "'\\*' is missing"),
            ({"cost": "cheap"}, "a cost is light, loaded"),
        ]:
            path.write_text(json.dumps(good | change))
            with pytest.raises(FileError, match=message):
                Profile.read(path)
