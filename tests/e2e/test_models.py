"""Today's architectures and options, on tiny random models: greedy output equals a plain engine's."""

import itertools

import pytest

from agspec_adapters import Session
from harness import SOURCE, drafts, engines, tiny_models
from harness.drafts import ragged_and_partly_wrong
from harness.sidecars import Stubs

pytestmark = [pytest.mark.vllm, pytest.mark.v2]

PROMPTS = [[3, 4, 5, 6, 7], [9, 8, 7, 50, 60, 70, 80], list(range(100, 140))]
FREE = {"max_tokens": 32, "ignore_eos": True}


def plain_outputs(arguments, prompts=PROMPTS, **params):
    with engines.running(arguments) as engine:
        outputs = engine.generate(prompts, **FREE | params)
    assert len(set(itertools.chain(*outputs))) > 8, "a model that repeats itself would hide a wrong context"
    return outputs


def width_of(llm):
    return llm.llm_engine.vllm_config.speculative_config.num_speculative_tokens


def test_a_prompt_with_an_image(folder):
    from PIL import Image

    arguments, stubs = tiny_models.arguments(folder, "image"), Stubs(folder)
    prompts = [
        {"prompt": "<image> is", "multi_modal_data": {"image": Image.new("RGB", (32, 32), colour)}}
        for colour in ("red", "blue")
    ]
    expected = plain_outputs(arguments, prompts)
    assert expected[0] != expected[1]
    with drafts.real_sidecar(folder) as sidecar, Session(sidecar.socket) as session:
        tags = session.tag()["extra_body"]["vllm_xargs"]
        with engines.running(arguments, stubs.socket) as engine:
            for _ in range(2):
                assert engine.generate(prompts, **FREE, extra_args=tags) == expected
            assert engine.counts()["accepted"] > 20


def test_lora_at_vllms_own_batch_limits(folder):
    arguments, stubs = tiny_models.arguments(folder) | {"enable_lora": True, "max_num_seqs": None}, Stubs(folder)
    arguments["dtype"] = "bfloat16" if engines.ON_GPU else "float32"
    adapter = {"lora": tiny_models.write_lora(folder / "adapter")}
    with engines.running(arguments) as engine:
        without, expected = (engine.generate(PROMPTS, **FREE, **each) for each in ({}, adapter))
    assert without != expected
    with engines.running(arguments, stubs.socket) as engine:
        assert 4 <= engine.call(width_of) < 64
        counts, _ = drafts.check(engine, stubs, PROMPTS, expected, ragged_and_partly_wrong, **FREE, **adapter)
    assert counts["accepted"] > 20


def test_a_tokenizer_built_on_tiktoken_as_kimis_is(folder):
    arguments = tiny_models.arguments(folder, vocab_size=2048) | {"trust_remote_code": True}
    tiny_models.use_tiktoken(arguments["model"], 2048)
    expected = plain_outputs(arguments)
    with drafts.real_sidecar(folder) as sidecar, Session(sidecar.socket) as session:
        tags = session.tag()["extra_body"]["vllm_xargs"]
        with engines.running(arguments, sidecar.socket) as engine:
            for _ in range(2):
                assert engine.generate(PROMPTS, **FREE, extra_args=tags) == expected
            assert engine.counts()["accepted"] > 20
        session.open_file("a.py", SOURCE)
        assert session.wait_indexed(30)
        assert sidecar.draft(session.secret, "def parse_header(line):\n").text.startswith('    """Split')
