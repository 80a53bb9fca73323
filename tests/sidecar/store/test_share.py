import json
import multiprocessing
import os
import random
import signal
import zipfile

import pytest

from agspec_core import _native
from agspec_core.policies import adaptive
from agspec_core.policies.cost import LIGHT
from agspec_proto.tags import Tags
from agspec_sidecar.store.share_file import ShareFile
from harness import eventually, processes
from harness.stepping import tokens

ANN, BOB = Tags("a" * 32), Tags("b" * 32)
PROMPT, REPLY = list(range(1000, 1060)), list(range(2000, 2080))


def drafted(sidecar, tags, text):
    return {token for draft in sidecar.decode(tags, tokens([7]), tokens(text)) for token in draft}


def test_replies_are_shared_and_prompts_are_not(folder):
    with processes.running(folder, "--share", "--cost", "light") as sidecar:
        sidecar.decode(ANN, tokens(PROMPT), tokens(REPLY))
        eventually(lambda: sidecar.status().shared_tokens)
        assert len(drafted(sidecar, BOB, REPLY) & set(REPLY)) > 60
        drafts = sidecar.decode(BOB, tokens([7]), tokens(PROMPT))
        assert len(drafts) == len(PROMPT)
        assert not any(set(draft) & set(PROMPT[written:]) for written, draft in enumerate(drafts, 1))
        assert "one team's server" in sidecar.log.read_text()


@pytest.mark.parametrize(("is_kept", "stop"), [(True, signal.SIGTERM), (True, signal.SIGHUP), (False, signal.SIGTERM)])
def test_replies_survive_a_restart_only_with_the_file(folder, is_kept, stop):
    flags = "--share", "--cost", "light", *["--share-file", str(folder / "new/kept")] * is_kept
    with processes.running(folder / "first", *flags) as sidecar:
        sidecar.decode(ANN, tokens(PROMPT), tokens(REPLY))
        eventually(lambda: sidecar.status().shared_tokens)
        sidecar.process.send_signal(stop)
        assert sidecar.process.wait(30) == 0
    with processes.running(folder / "second", *flags) as sidecar:
        drafts = sidecar.decode(BOB, tokens([7]), tokens(REPLY))
        assert any(set(draft) & set(REPLY[written:]) for written, draft in enumerate(drafts, 1)) == is_kept
    assert not is_kept or (folder / "new/kept").stat().st_mode & 0o777 == 0o600


def sharing(max_bytes=1 << 20):
    policy = adaptive.policy(LIGHT, None)
    policy.share(max_bytes)
    return policy


def test_the_oldest_replies_make_room():
    policy, chance = sharing(), random.Random(0)
    replies = [tokens(chance.choices(range(50_000), k=200)) for _ in range(2000)]
    for reply in replies:
        policy.add_shared(reply)
        assert policy.shared_size().memory_bytes <= 1 << 20
    kept = policy.shared_replies()
    assert 20 < len(kept) < 1000
    assert kept == [(reply.tobytes(), 0) for reply in replies[-len(kept) :]]
    session = _native.LiveIndex(adaptive.INDEX)
    assert list(policy.propose(session, replies[-1][:50], "main").tokens[:1]) == [replies[-1][50]]


@pytest.fixture
def saved(folder):
    policy = sharing()
    file = ShareFile(folder / "kept", policy, 1 << 20, frozen=False)
    file.use_tokenizer("one")
    policy.add_shared(tokens(REPLY), salt_hash=7)
    policy.set_weights([0.5] * len(policy.weights()))
    file.save()
    return folder / "kept"


@pytest.mark.parametrize("frozen", [False, True])
def test_learned_weights_come_back_unless_they_are_frozen(saved, frozen):
    ShareFile(saved, policy := sharing(), 1 << 20, frozen=frozen)
    assert policy.shared_replies() == [(tokens(REPLY).tobytes(), 7)]
    assert (set(policy.weights()) == {0.5}) != frozen


def test_a_frozen_sidecar_saves_the_weights_that_were_learned_before(saved):
    ShareFile(saved, sharing(), 1 << 20, frozen=True).save()
    ShareFile(saved, policy := sharing(), 1 << 20, frozen=False)
    assert set(policy.weights()) == {0.5}


def test_a_kill_in_mid_save_leaves_the_last_file_and_no_litter(saved):
    def die_while_saving():
        file = ShareFile(saved, sharing(), 1 << 20, frozen=False)
        zipfile.ZipFile.close = lambda archive: os.kill(os.getpid(), signal.SIGKILL)
        file.save()

    child = multiprocessing.get_context("fork").Process(target=die_while_saving)
    child.start()
    child.join()
    assert (child.exitcode, len(list(saved.parent.iterdir()))) == (-signal.SIGKILL, 2)
    ShareFile(saved, policy := sharing(), 1 << 20, frozen=False)
    assert (len(policy.shared_replies()), list(saved.parent.iterdir())) == (1, [saved])


def test_a_place_where_nothing_can_be_saved_is_refused_at_start_up(saved):
    result = processes.command("run", "--socket", saved.parent / "s", "--share", "--share-file", saved / "file")
    assert (result.returncode, "cannot be written" in result.stderr) == (1, True)


def from_a_later_release(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("info.json", json.dumps({"format": "agspec-share", "version": 3}))


@pytest.mark.parametrize(
    ("spoil", "fingerprint"),
    [
        (lambda path: None, "another"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "one"),
        (from_a_later_release, "one"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_as_it_is(saved, spoil, fingerprint):
    spoil(saved)
    before = saved.read_bytes()
    file = ShareFile(saved, policy := sharing(), 1 << 20, frozen=False)
    file.use_tokenizer(fingerprint)
    file.save()
    assert (policy.shared_replies(), saved.read_bytes()) == ([], before)
