"""Each folder here holds what a release offered, and files that it wrote or read. Never edit one."""

import json
import shutil
import zipfile
from dataclasses import asdict
from pathlib import Path

import pytest

from agspec_adapters import Session
from agspec_core.corpora.global_corpus import CorpusFile
from agspec_core.offline import logs
from agspec_core.policies import adaptive
from agspec_core.policies.paper import PaperSettings
from agspec_core.policies.profile import Profile
from agspec_proto.settings import ALL, Settings
from agspec_proto.v1 import engine_pb2
from agspec_sidecar.store.share_file import ShareFile
from agspec_sidecar.store.state import State
from harness import ROOT, SOURCE, processes, surface

RELEASES = sorted(path.parent for path in ROOT.glob("tests/release/*/surface.txt"))
# Each has its upgrade step in CHANGELOG.md.
WITHDRAWN = {
    *(f"flag {command} --engine VALUE" for command in ("agspec profile", "agspec replay", "agspec-sidecar run")),
    *("variable AGSPEC_ENGINE", "key engine", "json replay engine"),
    "tag agspec_generation",
}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def test_everything_that_a_release_offered_is_still_offered(folder):
    promised = {line for release in RELEASES for line in (release / "surface.txt").read_text().splitlines()}
    assert {line.split()[0] for line in promised} == {
        *("command", "flag", "variable", "key", "tag", "python", "json", "metric")
    }
    assert promised - surface.promises(folder) == WITHDRAWN


@each_release
def test_a_sidecar_serves_from_the_files_that_a_release_wrote(release, folder):
    CorpusFile(release / "stored.corpus").check_contents()
    shutil.copy(release / "state.json", folder)
    files = [
        "--corpus",
        release / "stored.corpus",
        "--profile",
        release / "profile.json",
        "--state",
        folder / "state.json",
    ]
    with processes.running(folder, *files) as sidecar, Session(sidecar.socket) as session:
        assert session.wait_indexed(30)
        draft = sidecar.draft(session.secret, "def parse_header(line")
        assert (draft.corpus, draft.text[:2]) == (engine_pb2.CORPUS_GLOBAL, "):")
    assert {json.loads(line)["level"] for line in sidecar.log.read_text().splitlines() if line[0] == "{"} == {"info"}


@each_release
def test_a_profile_and_a_state_open_whole(release):
    curves = Profile.read(release / "profile.json").curves
    read = {model: {role: asdict(curve) for role, curve in roles.items()} for model, roles in curves.items()}
    assert json.loads(json.dumps(read)) == json.loads((release / "profile.json").read_text())["models"]

    policy, scales = PaperSettings().policy(), json.loads((release / "state.json").read_text())["scales"]
    State(release / "state.json", policy)
    assert {name: role.scale for name, role in policy.roles().items()} == scales
    assert scales["coder"] != PaperSettings().first_scale


@pytest.mark.parametrize(("release", "salt_hashes"), [("61343f1", [0]), ("0523b13", [0, 7])])
def test_a_share_file_opens_whole_and_is_saved_whole(folder, release, salt_hashes):
    path = Path(shutil.copy(ROOT / "tests/release" / release / "replies.share", folder))
    with zipfile.ZipFile(path) as archive:
        tokens, weights = archive.read("tokens"), json.loads(archive.read("info.json"))["weights"]
    for _ in range(2):
        (policy := adaptive.policy(None)).share(1 << 20)
        ShareFile(path, policy, 1 << 20, frozen=False).save()
        replies, hashes = zip(*policy.shared_replies(), strict=True)
        assert (b"".join(replies), list(hashes)) == (tokens, salt_hashes)
        opened = adaptive.named_weights(policy.weights())
        assert {name: opened[name] for name in weights} == weights


def test_drafting_that_a_release_switched_off_stays_off(folder):
    shutil.copy(ROOT / "tests/release/0523b13/sidecar.drafting.json", folder)
    with processes.running(folder) as sidecar:
        assert not sidecar.status().drafting


def test_a_record_of_version_1_opens_whole():
    (trajectory,) = logs.read(ROOT / "tests/release/61343f1/record.jsonl")
    assert [call.output for call in trajectory.calls] == [SOURCE]


def test_the_first_releases_settings_file_opens_whole():
    settings = Settings({"config": str(ROOT / "tests/release/963ddc5/settings.toml")})
    settings.check(ALL)
    assert len(settings.given) == 28
    assert (settings.index, settings.cost, settings.freeze_weights) == ("suffix", "0.05", True)
    assert (settings.watch, settings.engine_address) == ((Path("src"), Path("docs")), Path("run/b.sock"))
    assert (settings.max_memory, settings.max_session_memory, settings.max_file_size) == (4 << 30, 200_000_000, 4096)
