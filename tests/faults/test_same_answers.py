"""A real model gives the same answers with a real sidecar as without, whatever the request asks for."""

import itertools
import json
import tempfile
from pathlib import Path

import pytest

from agspec_adapters import Session
from agspec_cli.processes import start_sidecar, stop
from agspec_proto.v1 import engine_pb2
from harness import SMOL, SOURCE, engines, eventually, processes, tiny_models
from harness.sidecars import Stubs

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

ENGINE = {"model": SMOL, "max_model_len": 512, "kv_cache_memory_bytes": 1 << 29}
COPY = SOURCE * 2 + SOURCE[:17]
TURN = "<|im_start|>user\nSay it.<|im_end|>\n<|im_start|>assistant\n"
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["dark red", "light blue"]}, "ripe": {"type": "boolean"}},
    "required": ["colour", "ripe"],
    "additionalProperties": False,
}
CASES = {
    "logprobs": ([COPY], {"logprobs": 3}),
    "penalties": ([COPY], {"repetition_penalty": 1.05, "frequency_penalty": 0.05}),
    "stop string": ([COPY], {"stop": ["partition"], "max_tokens": 60}),
    "end token in a draft": ([f"{TURN}The red fox sleeps under the old oak tree.<|im_end|>\n" * 4 + TURN], {}),
    "16 schemas": (
        [f'{{"colour": "dark red", "ripe": true}}\nApple {number} in JSON: ' for number in range(16)],
        {"schema": SCHEMA, "max_tokens": 24},
    ),
    "n > 1": ([COPY], {"n": 3, "temperature": 1, "seed": 1, "max_tokens": 12}),
}
if engines.uses_v2_runner():
    # Too slow in Triton's interpreter. test_engine.py has one schema there, and test_sampling.py has n > 1.
    del CASES["16 schemas"], CASES["n > 1"]
    ENGINE |= {"max_num_seqs": 2, "max_num_batched_tokens": 512}  # Warm-up goes to the limits.


def answers(llm, prompts, params):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    params = {"temperature": 0, "max_tokens": 40} | params
    if schema := params.pop("schema", None):
        params["structured_outputs"] = StructuredOutputsParams(json=schema)
    outputs = [
        each for result in llm.generate(prompts, SamplingParams(**params), use_tqdm=False) for each in result.outputs
    ]
    logprobs = [sorted(step.items()) for each in outputs for step in each.logprobs or ()]
    exact = [(each.text, list(each.token_ids), each.finish_reason, each.stop_reason) for each in outputs]
    return [exact, [token for step in logprobs for token, _ in step]], [
        entry.logprob for step in logprobs for _, entry in step
    ]


def abort_one_of_two(llm):
    """Returns what the other request writes."""
    from vllm.sampling_params import SamplingParams

    engine, written = llm.llm_engine, {}
    for name in ("kept", "aborted"):
        engine.add_request(name, COPY, SamplingParams(temperature=0, max_tokens=70, ignore_eos=True))
    # A draft has at most 64 tokens, so neither can end in its first two steps.
    for step in itertools.count():
        if step == 2:
            engine.abort_request(["aborted"])
        if not engine.has_unfinished_requests():
            assert 0 < len(written["aborted"]) < 70
            return written["kept"]
        written |= {output.request_id: list(output.outputs[0].token_ids) for output in engine.step()}


@pytest.fixture(scope="module")
def plain():
    with engines.running(ENGINE) as engine:
        return {name: engine.call(answers, *case) for name, case in CASES.items()} | {
            "abort": engine.call(abort_one_of_two)
        }


@pytest.fixture(scope="module")
def sidecar(plain):
    with tempfile.TemporaryDirectory(prefix="agspec-") as folder:
        stubs = Stubs(Path(folder))
        process = start_sidecar(stubs.socket, "--cost", "light")
        yield stubs
        stop(process)


class TestOneEngine:
    @pytest.fixture(scope="class")
    def engine(self, sidecar):
        with engines.running(ENGINE | {"spec_tokens": 64}, sidecar.socket) as running:
            yield running

    @pytest.mark.parametrize("name", CASES)
    def test_the_answer_is_the_same(self, engine, plain, name):
        before = engine.counts()["accepted"]
        exact, logprobs = engine.call(answers, *CASES[name])
        assert exact == plain[name][0]
        assert logprobs == pytest.approx(plain[name][1], abs=1e-3)
        # This build verifies sampled drafts wrongly, so it gets none.
        assert (engine.counts()["accepted"] > before) == (name != "n > 1")

    def test_the_cases_end_as_they_are_meant_to(self, plain):
        assert plain["stop string"][0][0][0][2:] == ("stop", "partition")
        assert plain["end token in a draft"][0][0][0][2:] == ("stop", None)
        if "16 schemas" in CASES:
            assert all(json.JSONDecoder().raw_decode(text.strip()) for text, *_ in plain["16 schemas"][0][0])

    def test_an_abort_disturbs_no_other_request_and_leaves_nothing(self, engine, plain, sidecar):
        assert engine.call(abort_one_of_two) == plain["abort"]
        eventually(lambda: sidecar.status().running_requests == 0)


def test_a_restarted_engine_with_tensor_parallelism_drafts_from_files_sent_before(folder, monkeypatch):
    """SmolLM2's heads do not split in two, so this is a tiny model. It writes only letters, which a file can hold."""
    engines.allow_two_ranks(monkeypatch)
    arguments = tiny_models.arguments(folder) | {"tensor_parallel_size": 2}
    prompt = "def parse_header"
    params = {"allowed_token_ids": tiny_models.LETTERS, "ignore_eos": True}
    with processes.running(folder, tokenizer=arguments["model"]) as sidecar, Session(sidecar.socket) as session:
        with engines.running(arguments, sidecar.socket) as engine:
            expected = engine.call(answers, [prompt], params | {"extra_args": {"agspec_off": 1}})
            assert engine.counts()["drafted"] == 0
            session.open_file("a.py", prompt + expected[0][0][0][0])
            assert session.wait_indexed(30)
        with engines.running(arguments, sidecar.socket) as engine:
            tags = session.tag()["extra_body"]["vllm_xargs"]
            assert engine.call(answers, [prompt], params | {"extra_args": tags}) == expected
        assert sidecar.accepted(engine_pb2.CORPUS_WORKSPACE) > 10
