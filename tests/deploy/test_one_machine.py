"""The files for one machine, each checked by its own tool."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from harness import BIN, ROOT

pytestmark = pytest.mark.deploy

DEPLOY = ROOT / "deploy"
# For each alert: series on which it must fire, and series on which it must not, for an hour and a half.
ALERTS = {
    "AgSpecSidecarMissing": [
        {'agspec_plugin_failures_total{reason="no sidecar"}': each} for each in ("0+9x90", "4x90")
    ],
    "AgSpecNotDrafting": [{"agspec_engines": each, "agspec_drafting": "1x90"} for each in ("0x90", "1x90")],
    "AgSpecDraftsLate": [
        {"agspec_step_timeouts_total": each, "agspec_step_seconds_count": "0+1000x90"} for each in ("0+50x90", "0+1x90")
    ],
    "AgSpecLosingTime": [
        {"agspec_estimated_saved_seconds": each, "agspec_decode_seconds_total": "0+60x90"}
        for each in ("0-3x90", "0+20x90")
    ],
    "AgSpecShortOfMemory": [{f'agspec_evictions_total{{reason="{each}"}}': "0+2x90"} for each in ("memory", "idle")],
    "AgSpecRequestsWithoutSessions": [
        {"agspec_untagged_requests_total": each, "agspec_requests_total": "0+10x90"} for each in ("0+9x90", "0+1x90")
    ],
}


def run(*command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=60)


def test_compose_needs_a_key_and_listens_on_loopback():
    command = "docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json"
    assert "choose the key" in run(*command, MODEL="org/model", VLLM_API_KEY="").stderr
    (service,) = json.loads(run(*command, MODEL="org/model", VLLM_API_KEY="key").stdout)["services"].values()
    assert service["command"][0] == "org/model"
    assert service["environment"]["VLLM_API_KEY"] == "key"
    assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
    assert service["build"]["context"] == str(ROOT)


def test_systemd_accepts_the_unit(folder):
    assert shutil.which("systemd-analyze"), "this needs systemd: apt install systemd"
    unit = folder / "agspec.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/agspec/bin", str(BIN)))
    result = run("systemd-analyze", "verify", "--man=no", unit)
    assert (result.returncode, unit.name in result.stderr) == (0, False), result.stderr


def test_each_alert_fires_on_its_fault_and_not_without_it(folder):
    def case(name, series, count):
        query = f'count(ALERTS{{alertname="{name}", alertstate="firing"}}) or vector(0)'
        return {
            "interval": "1m",
            "input_series": [{"series": each, "values": values} for each, values in series.items()],
            "promql_expr_test": [
                {"expr": query, "eval_time": "85m", "exp_samples": [{"labels": "{}", "value": count}]}
            ],
        }

    assert shutil.which("promtool"), "this needs promtool: apt install prometheus"
    rules = DEPLOY / "alerts.yaml"
    assert re.findall(r"alert: (\w+)", rules.read_text()) == list(ALERTS)
    cases = [
        case(name, series, count) for name, both in ALERTS.items() for series, count in zip(both, (1, 0), strict=True)
    ]
    (folder / "test.yaml").write_text(yaml.dump({"rule_files": [str(rules)], "tests": cases}))
    result = run("promtool", "test", "rules", folder / "test.yaml")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_workflows_are_valid():
    result = run("actionlint", *(ROOT / ".github/workflows").iterdir())
    assert result.returncode == 0, result.stdout
