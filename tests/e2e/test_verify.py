"""`agspec verify` against real servers."""

import subprocess

import pytest

from harness import BIN, SMOL, engines, servers, smol_revision, tiny_models

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


@pytest.fixture(autouse=True)
def with_the_governor(monkeypatch):
    monkeypatch.delenv("AGSPEC_GOVERNOR")


def verify(server, *flags):
    command = [BIN / "agspec", "verify", "--url", f"{server.url}/v1", "--seed", "1", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    print(result.stderr, result.stdout)
    return result.returncode, result.stdout + result.stderr


def serving(folder, *flags, **variables):
    """A trained model on the CPU build, and on the slower rig a tiny one."""
    if engines.uses_v2_runner():
        return servers.serving_tiny(folder, tiny_models.arguments(folder), *flags, **variables)
    own = "--load-format", "auto", "--worker-cls", "auto", "--max-model-len", "512", "--revision", smol_revision()
    return servers.serving(folder, *own, *flags, model=SMOL, **variables)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_server_passes_and_keeps_no_session(folder, dtype):
    with serving(folder, "--dtype", dtype, "--api-key", "sesame") as server:
        code, said = verify(server, "--api-key", "sesame", "--seconds", "40")
        assert (code, said[:5]) == (0, "pass:")
        assert server.sidecar.status().sessions == 0
        cause = "it needs an API key, and none was given for this URL (HTTP 401 for /v1/models); pass --api-key"
        assert verify(server) == (1, f"error: {server.url}: {cause}\n")

        subprocess.run([BIN / "agspec-sidecar", "drafting", "off", "--socket", server.sidecar.socket], check=True)
        code, said = verify(server, "--api-key", "sesame", "--seconds", "1")
        assert code == 3
        assert said.startswith("cannot tell: only 0 drafted tokens")


@pytest.mark.v2
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_planted_fault_fails_with_the_seed_and_the_request(folder, dtype):
    fault = {"AGSPEC_TEST_FAULT": "wrong_graphs_for_drafts", "AGSPEC_SELF_CHECK": "0"}
    with serving(folder, "--dtype", dtype, **fault) as server:
        code, said = verify(server, "--seconds", "10")
    verdict, where, request, *_ = said.splitlines()
    assert code == 1
    assert verdict.startswith("fail: at token")
    assert where.startswith("With --seed 1, it is request")
    assert request.startswith('{"prompt": [')
