import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from agspec_core.text.tokenizer import load_tokenizer
from harness.engines import uses_v2_runner
from harness.sidecars import in_process

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("AGSPEC_") and not name.startswith("AGSPEC_TEST_")]:
    del os.environ[name]
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_DISABLE_TELEMETRY="1")
# A shell starts background jobs with SIGINT ignored, as nohup does SIGHUP, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_runtest_setup(item):
    os.environ.pop("AGSPEC_GOVERNOR", None)
    if item.get_closest_marker("vllm"):  # They count on drafts that would lose by the clock. Its own test turns it on.
        os.environ["AGSPEC_GOVERNOR"] = "0"
    if item.get_closest_marker("v2") and not uses_v2_runner():
        pytest.skip("needs vLLM 0.35 or later: see `make test-vllm-latest`")


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer("tekken")


@pytest.fixture
def folder():
    """Shorter than tmp_path, since a socket's path has a limit."""
    with tempfile.TemporaryDirectory(prefix="agspec-") as name:
        yield Path(name)


@pytest.fixture
def sidecar(folder, tokenizer):
    with in_process(folder, tokenizer) as running:
        yield running


@pytest.fixture
def tls(folder):
    """Flags for a sidecar, and the certificate that signs itself."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    (folder / "token").write_text("t" * 32 + "\n")
    return ["--tls-cert", cert, "--tls-key", key, "--token-file", folder / "token"], cert
