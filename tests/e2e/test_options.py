"""Whatever a request asks for, it gets plain vLLM's response, with right, wrong and absent drafts."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest

from agspec_adapters.vllm import versions
from harness import drafts, engines, eventually, tiny_models
from harness.drafts import ragged_and_partly_wrong, right
from harness.sidecars import Stubs

pytestmark = [pytest.mark.vllm, pytest.mark.short]

PROMPT, NEIGHBOUR = [3, 4, 5, 6, 7], [9, 8, 7, 50, 60, 70, 80]
LETTERS = list(range(64, 90))  # a to z.
STOPS = ["ababa", "babab", "abba", "baab"]  # One soon ends a reply of two penalised letters, but not before a draft.
SAMPLED = {"temperature": 0.9, "seed": 7}
# Each has an effect on the plain engine's response, which the test checks.
CASES = {
    "seed": SAMPLED,
    "top-k and top-p": SAMPLED | {"top_k": 20, "top_p": 0.8},
    "min_p": SAMPLED | {"min_p": 0.5},
    "n": SAMPLED | {"n": 2},
    "logit_bias": {"logit_bias": {20: 2.5, 30: 2.5}},
    "penalties": {"presence_penalty": 0.4, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    "allowed_token_ids": {"allowed_token_ids": LETTERS},
    "bad_words": {"allowed_token_ids": LETTERS[:2], "bad_words": ["aaa", "bbb", "abab"]},
    "min_tokens": {"allowed_token_ids": [64, 65, tiny_models.END_TOKEN], "ignore_eos": False, "min_tokens": 12},
    "stop": {"allowed_token_ids": LETTERS[:2], "frequency_penalty": 2, "stop": STOPS},
    "stop_token_ids": {
        "allowed_token_ids": LETTERS[:9],
        "frequency_penalty": 2,
        "stop_token_ids": [64],
        "min_tokens": 4,
    },
    "logprobs": {"logprobs": 2, "prompt_logprobs": 1},
    "logprob_token_ids": {"logprobs": 2, "logprob_token_ids": [10, 11]},
    "repetition_detection": {
        "allowed_token_ids": [64],
        "repetition_detection": {"max_pattern_size": 2, "min_count": 6},
    },
}
# The V1 runner cannot honour these beside a draft.
UNDRAFTED_ON_V1 = {"seed", "top-k and top-p", "min_p", "n", "logit_bias", "logprob_token_ids"}

COMPARED_HERE = {name for case in CASES.values() for name in case} | {"max_tokens"}
COMPARED_ELSEWHERE = {"structured_outputs", "extra_args"}  # In test_random.py and test_engine.py.
# vLLM's verifier applies these at each drafted position, on the runners that have them. That is read, not run.
APPLIED_BY_THE_VERIFIER = {"thinking_token_budget", "trace_decode_token_ids"}
BEFORE_DECODING = {
    *("prompt_logprob_token_ids", "prompt_logprob_start", "routed_experts_prompt_start"),
    *("skip_reading_prefix_cache", "skip_clone"),
}
AFTER_DECODING = {
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("flat_logprobs", "output_kind", "stream_interval", "output_text_buffer_length"),
}
REFUSED_AT_START = {"watermarking"}  # It needs a flag that vLLM refuses beside drafts that are not sampled.


def public_fields():
    from vllm import SamplingParams

    return {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}


def test_every_option_has_been_judged():
    """For a new one: compare it here, say why drafts cannot touch it, or have `options.py` serve it without them."""
    with engines.process() as pool:
        fields = pool.submit(public_fields).result(300)
    judged = COMPARED_HERE | COMPARED_ELSEWHERE | APPLIED_BY_THE_VERIFIER | BEFORE_DECODING | AFTER_DECODING
    assert fields - judged - REFUSED_AT_START == set()


def responses(llm, options):
    """Of a request with these options, and of a greedy one in the same batch."""
    from vllm import sampling_params

    usual = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
    if detection := options.get("repetition_detection"):
        options = options | {"repetition_detection": sampling_params.RepetitionDetectionParams(**detection)}
    # Before 0.32, the CPU build ignores a seed unless every request in the batch has one.
    neighbours = SAMPLED if "seed" in options and versions.installed_version() < "0.32" else {}
    params = [sampling_params.SamplingParams(**usual | each) for each in (options, neighbours)]
    results = llm.generate([{"prompt_token_ids": each} for each in (PROMPT, NEIGHBOUR)], params, use_tqdm=False)
    found = {"texts": [], "ends": [], "ranked": [], "logprobs": []}
    for result in results:
        for output in result.outputs:
            found["texts"].append([*result.prompt_token_ids, *output.token_ids])
            found["ends"].append((output.text, output.finish_reason, output.stop_reason))
            for step in filter(None, [*(result.prompt_logprobs or ()), *(output.logprobs or ())]):
                found["ranked"].append(sorted(step))
                found["logprobs"] += [step[token].logprob for token in sorted(step)]
    return found


def beams(llm):
    from vllm.sampling_params import BeamSearchParams

    if "allowed_token_ids" not in BeamSearchParams.__struct_fields__:
        return None
    params = BeamSearchParams(beam_width=2, max_tokens=4, allowed_token_ids=LETTERS[:5])
    return [beam.tokens for beam in llm.beam_search([{"prompt_token_ids": PROMPT}], params)[0].sequences]


@pytest.fixture(scope="module")
def stubs():
    with tempfile.TemporaryDirectory(prefix="agspec-") as folder:
        yield Stubs(Path(folder))


@pytest.fixture(scope="module")
def plain(stubs):
    with engines.running(tiny_models.arguments(stubs.socket.parent)) as engine:
        found = {name: engine.call(responses, case) for name, case in ({"usual": {}} | CASES).items()}
        return found | {"beams": engine.call(beams)}


@pytest.fixture(scope="module")
def engine(plain, stubs):
    with engines.running(tiny_models.arguments(stubs.socket.parent) | {"spec_tokens": 8}, stubs.socket) as running:
        yield running


def drafting(texts, shape):
    """What follows a stop string or a stop token is drafted too, so that a step runs past it."""

    def draft(tokens, limit):
        return known(tokens, limit) if any(text[: len(tokens)] == tokens for text in texts) else []

    known = drafts.knowing(texts, shape).draft
    return drafts.Scripted(draft)


@pytest.mark.parametrize("name", CASES)
def test_the_response_is_plain_vllms(engine, plain, stubs, name):
    expected = plain[name]
    assert expected != plain["usual"]
    assert expected["ends"][0][1] == "stop" or not name.startswith("stop")
    texts = [[*text, *[64] * 8] for text in expected["texts"]]
    for shape in (right, ragged_and_partly_wrong, None):
        eventually(lambda: not engine.call(engines.is_connected))
        with drafting(texts, shape or (lambda *_: [])).serving(stubs.engine_socket) as sidecar:
            eventually(lambda: engine.call(engines.is_connected))
            before = Counter(engine.counts())
            found = engine.call(responses, CASES[name])
        assert found == expected | {"logprobs": pytest.approx(expected["logprobs"], abs=1e-3)}
        if shape is right:
            own = {start.request_id for start in sidecar.starts if sidecar.requests[start.request_id][:5] == PROMPT}
            rows = (row for step in sidecar.steps for row in zip(step.request_ids, step.verified_lens, strict=True))
            is_drafted = engines.uses_v2_runner() or name not in UNDRAFTED_ON_V1
            assert (Counter(engine.counts()) - before)["accepted"] > 0 or not is_drafted
            assert any(verified for request, verified in rows if request in own) == is_drafted


def test_a_reply_can_stop_right_after_a_draft_that_reaches_min_tokens(engine, stubs):
    options = {"allowed_token_ids": [64, 65], "frequency_penalty": 2, "stop_token_ids": [64], "min_tokens": 8}
    sidecar = drafts.Scripted(lambda tokens, limit: ([65] * (len(PROMPT) + 8 - len(tokens)))[:limit])
    outputs, counts = drafts.decode(engine, stubs, sidecar, [PROMPT], max_tokens=20, **options)
    assert outputs == [[65] * 8 + [64]]
    assert counts["accepted"]


def test_beam_search_with_allowed_tokens(engine, plain):
    if plain["beams"] is None:
        pytest.skip("this vLLM has no such option")
    assert engine.call(beams) == plain["beams"]
    assert {token for beam in plain["beams"] for token in beam[len(PROMPT) :]} <= set(LETTERS[:5])
