"""`engine_arguments` without a model, so without vLLM. tests/e2e/test_width.py has the rest."""

import copy
import json
import shlex
from types import SimpleNamespace

import pytest

from agspec_adapters.vllm import engine_arguments, versions
from agspec_adapters.vllm.settings import UnsupportedSetupError
from agspec_adapters.vllm.setup import checks, tokenizers, vllm_names
from agspec_adapters.vllm.setup.flags import MIDDLEWARE, REASONS_KEY, SCHEDULER, WORKER
from harness import ROOT


@pytest.fixture(autouse=True)
def install(monkeypatch):
    def pretend(version):
        monkeypatch.setattr(versions, "installed_version", lambda: version)

    pretend("0.36.0")
    return pretend


def test_the_users_arguments_are_kept_and_not_changed():
    yours = {"max_num_seqs": 8, "additional_config": {"a": 1}, "speculative_config": {"num-speculative-tokens": 9}}
    before = copy.deepcopy(yours)
    merged = engine_arguments(**yours)
    assert yours == before
    assert (merged["max_num_seqs"], merged["additional_config"]["a"]) == (8, 1)
    assert merged["speculative_config"] == {"method": "agspec", "num_speculative_tokens": 9}
    assert "async_scheduling" not in merged  # vLLM turns it on wherever it can.


@pytest.mark.parametrize("version", ["0.32.0", "0.36.0"])
def test_merging_twice_changes_nothing(install, version):
    install(version)
    once = engine_arguments()
    assert engine_arguments(**once) == once


def flags_of(arguments):
    flags = []
    for name in ("scheduler_cls", "async_scheduling", "worker_cls", "speculative_config"):
        flag, value = name.replace("_", "-"), arguments.get(name)
        if value is not None:
            flags += (
                [f"--no-{flag}"] if not value else [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
            )
    return [*flags, "--middleware", MIDDLEWARE]


@pytest.mark.parametrize("version", ["0.32.0", "0.36.1+cu130"])
def test_the_docs_give_the_flags_that_serve_uses(install, version):
    install(version)
    documented = (ROOT / "docs" / "vllm.md").read_text().replace("\\\n", " ").splitlines()
    commands = [shlex.split(line) for line in documented if line.startswith("vllm serve")]
    assert ["vllm", "serve", "MODEL", *flags_of(engine_arguments(spec_tokens=64))] in commands


def test_the_manifest_runs_the_fast_mode():
    manifest = (ROOT / "deploy" / "kubernetes.yaml").read_text()
    flags = flags_of(engine_arguments(spec_tokens=64))
    assert all(f"{flag}={value}" in manifest for flag, value in zip(flags[::2], flags[1::2], strict=True))
    assert "async-scheduling" not in manifest


@pytest.mark.parametrize(
    ("version", "variables", "yours", "reason"),
    [
        ("0.36.0", {"AGSPEC_MODE": "sync"}, {}, "the setting `mode` is sync"),
        ("0.36.0", {}, {"async_scheduling": False}, "asynchronous scheduling was switched off"),
        ("0.32.0", {}, {}, "the fast mode needs vLLM 0.35 or later"),
    ],
)
def test_the_synchronous_mode_comes_with_its_reason(install, monkeypatch, version, variables, yours, reason):
    install(version)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    merged = engine_arguments(**yours)
    assert (merged["async_scheduling"], merged["additional_config"][REASONS_KEY]["mode"]) == (False, reason)


@pytest.mark.parametrize(("cap", "width"), [("2", 2), ("40", 40), ("128", 64)])
def test_cap_sets_the_width(monkeypatch, cap, width):
    monkeypatch.setenv("AGSPEC_CAP", cap)
    assert engine_arguments()["speculative_config"]["num_speculative_tokens"] == width


@pytest.mark.parametrize(
    ("version", "yours", "reason"),
    [
        ("0.36.0", {"scheduler_cls": "queue.Queue"}, "needs --scheduler-cls"),
        ("0.36.0", {"worker_cls": "queue.Queue"}, "needs --worker-cls"),
        ("0.36.0", {"worker_cls": "no.such.Worker"}, "cannot be imported"),
        ("0.36.0", {"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ("0.36.0", {"speculative_config": {"rejection_sample_method": "synthetic"}}, "standard"),
        ("0.36.0", {"speculative_config": {"method": "ngram"}}, "remove --speculative-config"),
        ("0.36.0", {"spec_method": "suffix"}, "remove --speculative-config"),
        ("0.36.0", {"speculative_config": "{}"}, "must be a dict"),
        ("0.36.0", {"spec_tokens": 0}, "from 1 to 128"),
        ("0.36.0", {"spec_tokens": 3, "speculative_config": {"num_speculative_tokens": 4}}, "both set"),
        ("0.32.0", {"async_scheduling": True}, "--no-async-scheduling here: the fast mode needs vLLM 0.35 or later"),
    ],
)
def test_a_conflict_is_refused_with_the_reason(install, version, yours, reason):
    install(version)
    with pytest.raises(ValueError, match=reason):
        engine_arguments(**yours)


@pytest.mark.parametrize(
    ("name", "value"),
    [*(("AGSPEC_STEP_TIMEOUT_MS", bad) for bad in ("fast", "0", "nan")), ("AGSPEC_MODE", "quick"), ("AGSPEC_CAP", "0")],
)
def test_a_bad_setting_is_refused(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(UnsupportedSetupError, match=name):
        engine_arguments()


@pytest.mark.parametrize(("version", "method"), [("0.33.0", "custom_class"), ("0.34.0", "agspec")])
def test_an_older_untested_release_needs_consent(install, monkeypatch, version, method):
    install(version)
    with pytest.raises(UnsupportedSetupError, match=f"vLLM {version} is untested"):
        engine_arguments()
    monkeypatch.setenv("AGSPEC_ALLOW_UNTESTED_VLLM", "1")
    assert engine_arguments()["speculative_config"]["method"] == method


@pytest.mark.parametrize("version", ["0.37.0", "1.0"])
def test_a_newer_release_is_refused_only_for_what_it_has_changed(install, monkeypatch, version):
    install(version)
    monkeypatch.setattr(vllm_names, "changes", list)
    assert engine_arguments()["speculative_config"]["method"] == "agspec"
    monkeypatch.setattr(vllm_names, "changes", lambda: ["Worker has no execute_model"])
    with pytest.raises(UnsupportedSetupError, match=f"vLLM {version} has changed .*: Worker has no execute_model"):
        engine_arguments()
    monkeypatch.setenv("AGSPEC_ALLOW_UNTESTED_VLLM", "1")
    assert engine_arguments()["speculative_config"]["method"] == "agspec"


@pytest.mark.parametrize("drafter", [None, {"method": "mtp", "num_speculative_tokens": 6}])
def test_the_last_steps_down_are_a_narrow_width_and_then_the_users_own_engine(monkeypatch, drafter):
    yours = {"max_num_seqs": 8, "speculative_config": drafter, "spec_tokens": None if drafter else 32}
    monkeypatch.setenv("AGSPEC_STEP_DOWN", "width")
    assert engine_arguments(**yours)["speculative_config"]["num_speculative_tokens"] == (6 if drafter else 4)
    monkeypatch.setenv("AGSPEC_STEP_DOWN", "retrieval")
    assert engine_arguments(**yours) == {"max_num_seqs": 8, "speculative_config": drafter}


@pytest.mark.parametrize(
    ("part", "name", "value", "reason"),
    [
        ("scheduler_config", "scheduler_cls", None, "--scheduler-cls"),
        ("parallel_config", "pipeline_parallel_size", 2, "pipeline parallelism"),
        ("parallel_config", "worker_cls", "queue.Queue", "--worker-cls"),
        ("speculative_config", "custom_method", None, "--speculative-config"),
        ("speculative_config", "rejection_sample_method", "synthetic", "standard"),
    ],
)
def test_an_engine_started_with_plain_flags_is_checked_too(part, name, value, reason):
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(async_scheduling=True, scheduler_cls=SCHEDULER),
        parallel_config=SimpleNamespace(pipeline_parallel_size=1, worker_cls=WORKER),
        speculative_config=SimpleNamespace(custom_method="agspec", model="m", rejection_sample_method="standard"),
    )
    checks.check_config(config, "0.36.0")
    setattr(getattr(config, part), name, value)
    with pytest.raises(UnsupportedSetupError, match=reason):
        checks.check_config(config, "0.36.0")


MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.mark.parametrize("yours", [{"speculative_config": MTP}, {"spec_method": "mtp", "spec_tokens": 3}])
def test_a_model_drafters_configuration_is_kept_whole(monkeypatch, yours):
    monkeypatch.setenv("AGSPEC_CAP", "64")
    merged = engine_arguments(**yours)
    assert merged["speculative_config"]["speculator_options"] == {"drafter": MTP}
    assert engine_arguments(**merged) == merged
    documented = (ROOT / "docs" / "vllm.md").read_text().replace("\\\n", " ").splitlines()
    commands = [shlex.split(line) for line in documented if line.startswith("vllm serve")]
    assert ["vllm", "serve", "MODEL", *flags_of(merged)] in commands


def test_the_width_is_never_below_the_drafters_depth(monkeypatch):
    monkeypatch.setenv("AGSPEC_CAP", "2")
    assert engine_arguments(speculative_config=MTP)["speculative_config"]["num_speculative_tokens"] == 3


@pytest.mark.parametrize(
    ("version", "yours", "reason"),
    [
        ("0.36.0", {"speculative_config": MTP | {"draft_sample_method": "probabilistic"}}, 'set "draft_sample_method"'),
        ("0.36.0", {"speculative_config": MTP | {"rejection_sample_method": "block"}}, "standard"),
        ("0.36.0", {"speculative_config": MTP, "async_scheduling": False}, "only in the fast mode"),
        ("0.36.0", {"speculative_config": {"method": "single_forward"}}, "cannot add to single_forward"),
        ("0.36.0", {"speculative_config": {"method": "double_forward"}}, "cannot add to double_forward"),
        ("0.36.0", {"speculative_config": MTP | {"prefill_skip_draft_verification": True}}, "with prefill_skip_draft"),
        ("0.36.0", {"speculative_config": {"prefill_skip_draft_verification": True}}, "only prefills"),
        ("0.32.0", {"speculative_config": MTP}, "the fast mode needs vLLM 0.35 or later"),
    ],
)
def test_a_drafter_that_cannot_be_added_to_is_refused(install, version, yours, reason):
    install(version)
    with pytest.raises(ValueError, match=reason):
        engine_arguments(**yours)


def test_a_tokenizer_that_the_sidecar_cannot_load_is_refused():
    with pytest.raises(UnsupportedSetupError, match="vLLM loaded SimpleNamespace; try --tokenizer-mode hf"):
        tokenizers.check(SimpleNamespace(sp_model=object()))
