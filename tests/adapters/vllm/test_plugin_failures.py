import logging
import os
import subprocess
import sys

import pytest

from agspec_adapters.vllm.failures import PluginFailures
from agspec_adapters.vllm.metrics import FOLDER_VARIABLE


def test_the_first_of_a_kind_has_its_traceback_but_not_its_message(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("vllm.agspec"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("vllm.agspec"), "propagate", False)
    scheduler, worker, text = PluginFailures(), PluginFailures(), "a user's words"
    for failures in (scheduler, scheduler, worker):
        with failures.guarded("step not sent"):
            int(text)
    assert caplog.text.count("int(text)") == 2
    assert text not in caplog.text


@pytest.mark.parametrize(
    ("variable", "registry"),
    [(FOLDER_VARIABLE, "REGISTRY"), ("PROMETHEUS_MULTIPROC_DIR", "MultiProcessCollector(CollectorRegistry())")],
)
def test_the_metric_counts_every_processes_failures(folder, variable, registry):
    def run(code):
        imports = "from agspec_adapters.vllm.failures import *; from prometheus_client import *"
        command = [sys.executable, "-I", "-c", f"{imports}; from prometheus_client.multiprocess import *; {code}"]
        return subprocess.check_output(command, env=os.environ | {variable: str(folder)}, text=True)

    for count in (1, 2):
        run(f"failures = PluginFailures(); [failures.add('step not sent', '') for _ in range({count})]")
        run("metrics.add(metrics.DECODE_SECONDS, 'without', 0.25)")
    metrics = run(f"metrics.register(); print(generate_latest({registry}).decode())")
    assert 'agspec_plugin_failures_total{reason="step not sent"} 3.0' in metrics
    assert 'agspec_plugin_decode_seconds_total{drafts="without"} 0.5' in metrics
