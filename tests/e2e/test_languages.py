"""The examples in other languages, against a real sidecar."""

import json
import os
import subprocess

import pytest

from agspec_cli.processes import start_sidecar, stop
from harness import ROOT, SMOL
from harness.sidecars import Stubs

pytestmark = pytest.mark.languages


@pytest.fixture
def run(folder):
    stubs = Stubs(folder)
    process = start_sidecar(stubs.socket, "--tokenizer", SMOL, "--cost", "light")

    def run(*command, cwd=ROOT):
        environment = os.environ | {"AGSPEC_SOCKET": str(stubs.socket)}
        output = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, timeout=120, check=True)
        assert stubs.status().sessions == 0
        return output.stdout.decode()

    yield run
    stop(process)


def test_the_typescript_client_gets_a_draft_from_its_file(run):
    output = run("npm", "start", "--silent", cwd=ROOT / "examples/typescript")
    assert json.loads(output)["draft"].startswith(" Math.PI")


def test_the_grpcurl_recipes_get_a_draft_from_their_file(run):
    output = run("examples/grpcurl.sh")
    assert '"text": " math.pi' in output
    assert "CORPUS_WORKSPACE" in output


def test_grpcurl_can_list_the_services_and_check_health(run, folder):
    target = f"unix://{Stubs(folder).socket}"
    assert run("grpcurl", "-plaintext", target, "list").split() == ["agspec.v1.SessionService", "grpc.health.v1.Health"]
    assert '"SERVING"' in run("grpcurl", "-plaintext", target, "grpc.health.v1.Health/Check")
    asked = ("-d", '{"service": "agspec.v1.SessionService"}')
    assert '"SERVING"' in run("grpcurl", "-plaintext", *asked, target, "grpc.health.v1.Health/Check")
