"""`agspec serve` with vLLM's other front ends, and with flags that it must see through."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from agspec_adapters import Session
from agspec_adapters.vllm.releases import MIDDLEWARE
from harness import BIN, engines, eventually, servers, tiny_models

pytestmark = [pytest.mark.vllm, pytest.mark.v2]
PROMPT, LENGTH = [3, 4, 5, 6, 7], 32


@pytest.mark.parametrize(
    ("flags", "file", "reason"),
    [
        ([], "pipeline-parallel-size: 2", "pipeline parallelism"),
        (["--scheduler-cl", "queue.Queue"], "", "needs --scheduler-cls"),
        (["--speculative-config.method", "ngram"], "", "remove --speculative-config"),
    ],
)
def test_a_conflict_is_refused_however_it_is_spelt(folder, flags, file, reason):
    (folder / "vllm.yaml").write_text(f"host: 127.0.0.1\n{file}")
    command = [BIN / "agspec", "serve", tiny_models.write(folder / "model", "dense"), "--socket", folder / "s.sock"]
    result = subprocess.run([*command, "--config", folder / "vllm.yaml", *flags], capture_output=True, text=True)
    assert result.returncode == 1
    assert any(line.startswith("error: ") and reason in line for line in result.stderr.splitlines()), result.stderr
    assert "Loading model" not in result.stdout


@pytest.fixture(scope="module")
def model():
    """Its engine arguments, and what a plain engine writes."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = tiny_models.arguments(Path(folder))
        Path(arguments["model"], "chat_template.jinja").write_text(servers.CHAT_TEMPLATE)
        with engines.running(arguments) as engine:
            expected = engine.generate([PROMPT], max_tokens=LENGTH, ignore_eos=True)[0]
        yield arguments, expected


def serving(folder, arguments, *flags, **variables):
    own = ["--load-format", "random", "--worker-extension-cls", arguments["worker_extension_cls"]]
    own += ["--max-num-seqs", "4", "--kernel-config", json.dumps(arguments["kernel_config"]), "--agspec-cost", "light"]
    return servers.serving(folder, *own, *flags, model=arguments["model"], **variables)


def complete(server, session, headers=None):
    body = {"prompt": PROMPT, "max_tokens": LENGTH, "ignore_eos": True, "return_token_ids": True}
    reply = server.post("/v1/completions", body | session.tag()["extra_body"], headers)
    return json.loads(reply)["choices"][0]["token_ids"]


def test_data_parallel_engines_share_a_sidecar_and_its_sessions(folder, model, monkeypatch):
    engines.allow_two_ranks(monkeypatch)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "auto")
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")
    arguments, expected = model
    flags = "--data-parallel-size", "2", "--api-server-count", "1", "--middle", MIDDLEWARE
    with serving(folder, arguments, *flags) as server, Session(server.sidecar.socket) as session:
        assert [setup.mode for setup in server.sidecar.status().engine_setups] == ["fast"] * 2
        assert complete(server, session, {"X-data-parallel-rank": "0"}) == expected
        before = server.sidecar.accepted()
        assert complete(server, session, {"X-data-parallel-rank": "1"}) == expected
        eventually(lambda: server.sidecar.accepted() > before + 20)
    assert f"'middleware': ['{MIDDLEWARE}']" in server.log.read_text()


def test_the_rust_front_end_serves_tagged_requests(folder, model):
    arguments, expected = model
    with serving(folder, arguments, VLLM_USE_RUST_FRONTEND="1") as server, Session(server.sidecar.socket) as session:
        assert [complete(server, session) for _ in range(2)] == [expected] * 2
        eventually(lambda: server.sidecar.accepted() > 20)
    assert "the Rust front end takes no middleware" in server.log.read_text()


def test_the_plugin_works_with_the_last_releases_sidecar(folder, model):
    release = Path(os.environ.get("AGSPEC_TEST_BUILD", ".build"), "release")
    if not release.exists():
        pytest.skip("`make test-vllm-latest` builds it")
    arguments, expected = model
    socket = folder / "sidecar.sock"
    command = [release / "bin" / "agspec-sidecar", "run", "--socket", socket, "--cost", "light"]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": ""}, cwd=folder) as sidecar:
        try:
            eventually(socket.exists)
            with engines.running(arguments, socket) as engine, Session(socket) as session:
                params = {
                    "max_tokens": LENGTH,
                    "ignore_eos": True,
                    "extra_args": session.tag()["extra_body"]["vllm_xargs"],
                }
                assert [engine.generate([PROMPT], **params) for _ in range(2)] == [[expected]] * 2
                assert engine.call(engines.is_fast)
                assert engine.call(transport_of) == "FastLane"
                assert engine.counts()["accepted"] > 20
        finally:
            sidecar.terminate()


def transport_of(llm):
    return engines.with_link(llm, lambda link: type(link._connection.transport).__name__)
