import json
import shlex
from types import SimpleNamespace

import pytest

from agspec_adapters.vllm import checks, releases
from agspec_adapters.vllm.releases import UnsupportedSetupError
from agspec_cli.serving import vllm_flags
from harness import ROOT


def test_the_users_arguments_come_first_and_unchanged():
    assert vllm_flags(["m", "-tp", "2", "--port=9"], "0.35.0")[:4] == ["m", "-tp", "2", "--port=9"]


@pytest.mark.parametrize("version", ["0.32.0", "0.35.1+cu130"])
def test_the_docs_give_the_flags_that_serve_uses(version):
    documented = (ROOT / "docs" / "vllm.md").read_text().replace("\\\n", " ").splitlines()
    commands = [shlex.split(line) for line in documented if line.startswith("vllm serve")]
    assert ["vllm", "serve", *vllm_flags(["MODEL"], version)] in commands


@pytest.mark.parametrize(
    "flag",
    [
        "--speculative-config={}",
        "--speculative_config.method",
        "-sc",
        "--scheduler-cls",
        "--async-scheduling",
    ],
)
def test_flags_that_would_replace_ours_are_refused(flag):
    with pytest.raises(UnsupportedSetupError, match="remove -"):
        vllm_flags(["m", flag], "0.35.0")


@pytest.mark.parametrize(("version", "method"), [("0.33.0", "custom_class"), ("0.36.0", "agspec"), ("1.0", "agspec")])
def test_an_untested_release_needs_consent(monkeypatch, version, method):
    with pytest.raises(UnsupportedSetupError, match=f"vLLM {version} is untested"):
        vllm_flags(["m"], version)
    monkeypatch.setenv("AGSPEC_ALLOW_UNTESTED_VLLM", "1")
    assert json.loads(vllm_flags(["m"], version)[-3])["method"] == method


def good_config():
    return SimpleNamespace(
        scheduler_config=SimpleNamespace(async_scheduling=False, scheduler_cls=releases.SCHEDULER),
        parallel_config=SimpleNamespace(pipeline_parallel_size=1, worker_cls=releases.WORKER),
        speculative_config=SimpleNamespace(custom_method="agspec", model="m", rejection_sample_method="standard"),
    )


@pytest.mark.parametrize(
    ("part", "name", "value", "reason"),
    [
        ("scheduler_config", "async_scheduling", True, "--no-async-scheduling"),
        ("scheduler_config", "scheduler_cls", None, "--scheduler-cls"),
        ("parallel_config", "pipeline_parallel_size", 2, "pipeline parallelism"),
        ("parallel_config", "worker_cls", "queue.Queue", "--worker-cls"),
        ("speculative_config", "custom_method", None, "--speculative-config"),
        ("speculative_config", "rejection_sample_method", "synthetic", "standard"),
    ],
)
def test_an_unsupported_engine_is_refused_with_the_reason(part, name, value, reason):
    def check(config):
        checks.check_config(config, "0.35.0")
        checks.check_scheduler(config)

    config = good_config()
    check(config)
    setattr(getattr(config, part), name, value)
    with pytest.raises(UnsupportedSetupError, match=reason):
        check(config)


@pytest.mark.parametrize("value", ["fast", "0", "nan"])
def test_a_bad_time_out_is_refused(monkeypatch, value):
    monkeypatch.setenv("AGSPEC_STEP_TIMEOUT_MS", value)
    with pytest.raises(UnsupportedSetupError, match="AGSPEC_STEP_TIMEOUT_MS"):
        checks.step_timeout_s()
