"""Metrics, switches, settings, and a disk that lets the sidecar down."""

import json
import re
import resource
from array import array
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from agspec_adapters import Session
from agspec_core.corpora.global_corpus import write_corpus
from agspec_core.text.tokenizer import load_tokenizer
from agspec_proto import lane
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import Reader, variable
from agspec_proto.tags import Tags
from harness import ROOT, SMOL, processes
from harness.processes import command

WORDS = " one two three four five six seven eight nine ten"


def test_a_scripted_session_gives_exact_counts_and_the_dashboard_uses_real_names(folder, encode):
    with (
        processes.running(folder, "--policy", "paper", "--freeze-weights", "--max-memory", "3GiB") as sidecar,
        Session(sidecar.socket) as session,
    ):
        session.open_file("a.txt", WORDS)
        session.open_file(".env", "x")
        assert session.wait_indexed(30)
        # `paper` drafts as many tokens as match: " two" after one, then three of which " six" is wrong.
        sidecar.decode(Tags(session.secret, "coder"), [1], encode(" one two three four five ! ?"))
        sidecar.connection.start_request(1, Tags(), [1])
        drafter = {"proposal_lens": [0], "drafter_accepted_tokens": 7}
        sidecar.connection.transport.send(lane.Step(1, [1], [0], [1], [0], [0], [1], [2], late_steps=3, **drafter))
        sidecar.connection.transport.receive(10)
        text = processes.scrape(sidecar.metrics_port)
    samples = processes.samples(text)
    expected = {
        ("agspec_drafted_tokens_total", "coder", "raw", "workspace"): 4,
        ("agspec_accepted_tokens_total", "coder", "raw", "workspace"): 3,
        ("agspec_request_steps_total", "coder", "raw", "workspace"): 2,
        ("agspec_request_steps_total", "coder", "none", "raw"): 2,
        ("agspec_skipped_files_total", "secret"): 1,
        "agspec_drafter_accepted_tokens_total": 7,
        "agspec_requests_total": 2,
        "agspec_untagged_requests_total": 1,
        "agspec_step_timeouts_total": 3,
        "agspec_step_seconds_count": 5,
        "agspec_sessions": 1,
        "agspec_memory_limit_bytes": 3 << 30,
    }
    assert {key: samples[key] for key in expected} == expected
    assert 0 < samples["agspec_index_bytes"] < samples["agspec_resident_bytes"]

    dashboard = json.loads((ROOT / "deploy/grafana.json").read_text())
    used = {
        name for panel in dashboard["panels"] for name in re.findall(r"agspec_(?!plugin_)\w+", str(panel["targets"]))
    }
    assert len(used) > 10
    assert [name for name in used if not re.search(rf"^(# TYPE )?{name}\b", text, re.MULTILINE)] == []


def test_drafting_is_switched_off_and_on_without_a_restart(folder):
    prompt = list(range(100, 200))
    with processes.running(folder) as sidecar:
        for switch in ("off", "on"):
            assert command("drafting", switch, "--socket", sidecar.socket).returncode == 0
            assert any(sidecar.decode(Tags(), prompt, prompt)) == (switch == "on")


def test_a_full_disk_under_the_log_costs_nothing(folder):
    with processes.running(folder, log=Path("/dev/full")) as sidecar, Session(sidecar.socket) as session:
        session.open_file("a.txt", WORDS)
        assert session.wait_indexed(30)
        assert sidecar.draft(session.secret, " one two three").text.startswith(" four")
    assert sidecar.process.returncode == 0


def test_a_state_that_cannot_be_written_leaves_the_old_one(folder):
    prompt, state = list(range(100, 200)), folder / "sidecar.state.json"
    with processes.running(folder, "--policy", "paper") as sidecar:
        sidecar.decode(Tags(), prompt, prompt)
    saved = state.read_bytes()
    with processes.running(folder, "--policy", "paper") as sidecar:
        for number in range(200):
            sidecar.decode(Tags(role=f"{number:064}"), prompt, prompt[:9])
        resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (4096, 4096))  # Writes now fail part-way.
    assert "cannot be written" in sidecar.log.read_text()
    assert (state.read_bytes(), list(folder.glob("*.tmp"))) == (saved, [])


@pytest.mark.parametrize(
    ("damage", "tokenizer", "cause"),
    [
        (lambda data: data[:-4], SMOL, "cut short"),
        (lambda data: data[:-1] + b"\x01", SMOL, "checksum is wrong"),
        (lambda data: data[:12] + b"\x09" + data[13:], SMOL, "upgrade AgSpec"),
        (lambda data: data, "tekken", "another tokenizer"),
    ],
)
def test_a_bad_corpus_is_named_and_left_as_it_is(folder, damage, tokenizer, cause):
    path = folder / "corpus"
    write_corpus(path, [array("I", range(99))], load_tokenizer(SMOL), SMOL)
    path.write_bytes(data := damage(path.read_bytes()))
    result = command("run", "--socket", folder / "s", "--corpus", path, "--tokenizer", tokenizer)
    assert (result.returncode, cause in result.stderr, path.read_bytes()) == (1, True, data)


def test_the_manifests_fit_the_kubernetes_schema_and_name_real_settings():
    text = (ROOT / "deploy/kubernetes.yaml").read_text()
    documents = list(yaml.safe_load_all(text))
    assert len(documents) >= 4
    for document in documents:
        kubernetes_validate.validate(document, "1.32", strict=True)
    assert set(re.findall(r"AGSPEC_\w+", text)) <= {variable(each.name) for each in Settings.declared(Reader.SIDECAR)}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            yaml.safe_load(text.split("\n---")[0].replace("restartPolicy", "restart")), "1.32", True
        )
