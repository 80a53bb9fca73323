"""`agspec serve` with vLLM's other front ends, and with flags that it must see through."""

import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agspec_adapters import Session
from agspec_adapters.vllm.setup.flags import MIDDLEWARE
from agspec_adapters.vllm.versions import installed_version
from agspec_proto.v1 import engine_pb2
from harness import BIN, engines, eventually, free_port, servers, steps, tiny_models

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


@pytest.mark.parametrize(
    ("flag", "shown"),
    [
        ("--help=all", "--max-num-seqs"),
        ("--help=ModelConfig", "--dtype"),
        ("-h", "Config Groups"),
        ("--help", "--share"),
    ],
)
def test_each_form_of_help_starts_nothing(folder, flag, shown):
    command = [BIN / "agspec", "serve", "--socket", folder / "missing/s.sock", flag]
    assert shown in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert not (folder / "missing").exists()


@pytest.fixture(scope="module")
def model():
    """Its engine arguments, and what a plain engine writes."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = tiny_models.arguments(Path(folder))
        with engines.running(arguments) as engine:
            expected = engine.generate([PROMPT], max_tokens=LENGTH, ignore_eos=True)[0]
        yield arguments, expected


def complete(server, session, headers=None, prompt=PROMPT):
    body = {"prompt": prompt, "max_tokens": LENGTH, "ignore_eos": True, "return_token_ids": True}
    reply = server.post("/v1/completions", body | session.tag()["extra_body"], headers)
    return json.loads(reply)["choices"][0]["token_ids"]


def test_data_parallel_engines_share_a_sidecar_and_its_sessions(folder, model, monkeypatch):
    engines.allow_two_ranks(monkeypatch)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "auto")
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")
    arguments, expected = model
    flags = "--data-parallel-size", "2", "--api-server-count", "1", "--middle", MIDDLEWARE
    with servers.serving_tiny(folder, arguments, *flags) as server, Session(server.sidecar.socket) as session:
        assert [setup.mode for setup in server.sidecar.status().engine_setups] == ["fast"] * 2
        assert complete(server, session, {"X-data-parallel-rank": "0"}) == expected
        before = server.sidecar.accepted()
        assert complete(server, session, {"X-data-parallel-rank": "1"}) == expected
        eventually(lambda: server.sidecar.accepted() > before + 20)
    assert f"'middleware': ['{MIDDLEWARE}']" in server.log.read_text()


@pytest.mark.parametrize("attention", ["ALWAYS", "UNIFORM_BATCH"])
def test_ranks_that_share_experts_keep_their_graphs_and_idle_cheaply(folder, monkeypatch, attention):
    engines.allow_two_ranks(monkeypatch)
    arguments, prompts = tiny_models.arguments(folder, "moe"), [PROMPT, [9, 8, 7, 50]]
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "auto")
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")
    log, flags = (
        steps.Log(folder, monkeypatch),
        ("--data-parallel-size", "2", "--api-server-count", "1", "--spec-tokens", "7"),
    )

    def on_rank(rank, session, off="0"):
        return complete(server, session, {"X-data-parallel-rank": str(rank), "X-AgSpec-Off": off}, prompts[rank])

    with (
        servers.serving_tiny(folder, arguments, *flags, AGSPEC_TEST_ATTENTION=attention) as server,
        Session(server.sidecar.socket) as session,
        Session(server.sidecar.socket) as stranger,
        ThreadPoolExecutor(2) as pool,
    ):
        expected = [on_rank(rank, session, off="1") for rank in (0, 1)]  # Sharded random weights are another model.
        assert server.sidecar.accepted() == 0
        log.take()
        assert on_rank(0, session) == expected[0]
        assert min(step.padded for step in log.take().idle) == 1
        # Only one of the two has anything to copy.
        assert list(pool.map(on_rank, (0, 1), (session, stranger))) == expected
        assert server.sidecar.accepted() > 15
    assert steps.replayed_fraction(log.take().model, "FULL") >= 0.9  # But for the step beside the other's prompt.


@pytest.mark.parametrize("method", [None, "mtp", "dflash"])
def test_chat_gets_plain_vllms_tokens_and_drafts_from_an_opened_file(folder, monkeypatch, method):
    arguments, speculation = tiny_models.with_drafter(folder, method or "mtp")
    Path(arguments["model"], "chat_template.jinja").write_text(servers.CHAT_TEMPLATE)
    # Letters are the same tokens when a file holds them, and a penalty keeps the reply from copying itself.
    options = {"max_tokens": 60, "allowed_token_ids": list(range(64, 90)), "frequency_penalty": 0.5}
    messages = [{"role": "user", "content": "Say it."}]
    with engines.running(arguments) as engine:
        text, tokens = engine.call(chat, messages, options)
    log, flags = steps.Log(folder, monkeypatch), ["--speculative-config", json.dumps(speculation)] * bool(method)
    with servers.serving_tiny(folder, arguments, *flags) as server, Session(server.sidecar.socket) as session:
        session.open_file("a.txt", text)
        assert session.wait_indexed(30)
        log.take()
        body = {"messages": messages, "return_token_ids": True} | options | session.tag()["extra_body"]
        (choice,) = json.loads(server.post("/v1/chat/completions", body))["choices"]
        assert (choice["message"]["content"], choice["token_ids"]) == (text, tokens)
        eventually(lambda: server.sidecar.accepted(engine_pb2.CORPUS_WORKSPACE) > 30)
        (setup,) = server.sidecar.status().engine_setups
    assert (setup.mode, setup.graphs, setup.drafter, setup.stepped_down) == ("fast", "ragged", method or "", "")
    assert {step.mode for step in log.take().model if step.decodes} == {"FULL"}


def chat(llm, messages, options):
    from vllm import SamplingParams

    (output,) = llm.chat(messages, SamplingParams(temperature=0, **options), use_tqdm=False)[0].outputs
    return output.text, list(output.token_ids)


@pytest.mark.parametrize(("choice", "needs_rust"), [("1", False), ("auto", False), ("auto", True)])
def test_either_front_end_serves_tagged_requests(folder, model, choice, needs_rust):
    if choice == "auto" and installed_version() < "0.36":
        pytest.skip("needs vLLM 0.36")
    arguments, expected = model
    flags = ["--grpc-port", free_port()] * needs_rust
    with (
        servers.serving_tiny(folder, arguments, *flags, VLLM_USE_RUST_FRONTEND=choice) as server,
        Session(server.sidecar.socket) as session,
    ):
        assert [complete(server, session) for _ in range(2)] == [expected] * 2
        eventually(lambda: server.sidecar.accepted() > 20)
    assert ("the Rust front end takes no middleware" in server.log.read_text()) == (choice == "1" or needs_rust)
