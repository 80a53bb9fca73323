"""At temperature 1, drafts leave the model's distribution unchanged. `make test-vllm-latest` runs this."""

import math
from collections import Counter

import pytest

from agspec_core.tokenizer import load_tokenizer
from harness import SMOL, engines
from harness.sidecars import Scripted, Stubs

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif("not engines.uses_v2_runner()", reason="0.32's CPU build gets no drafts for sampled requests"),
]

SAMPLES = 256
CHI_SQUARE_LIMIT = 16.3  # Three degrees of freedom, p = 0.001.
ENGINE = {
    "model": SMOL,
    "max_model_len": 64,
    "max_num_seqs": 64,
    "block_size": 32,
    "kv_cache_memory_bytes": 1 << 28,
}


def top_three(llm, prompt):
    """The next token's three likeliest values with their probabilities, from a step that has no draft."""
    from vllm import SamplingParams

    (result,) = llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=1, logprobs=3))
    return {token: math.exp(entry.logprob) for token, entry in result.outputs[0].logprobs[0].items()}


def test_a_drafted_token_is_sampled_as_often_as_the_model_would(folder):
    stubs = Stubs(folder)
    # A request's first token has no draft. Here it is all but certain, and the second is open.
    *prompt, certain = load_tokenizer(SMOL).encode("The United States of America")
    with (
        Scripted(None).serving(stubs.engine_socket) as sidecar,
        engines.running(ENGINE, stubs.socket) as engine,
    ):
        expected = engine.call(top_three, [*prompt, certain])
        drafted = max(expected, key=expected.get)
        assert 0.1 < expected[drafted] < 0.5
        sidecar.draft = lambda tokens, limit: [drafted] if len(tokens) == len(prompt) + 1 else []

        outputs = engine.generate([prompt] * SAMPLES, temperature=1, max_tokens=3, ignore_eos=True)

        assert engine.counts()["drafted"] > 0.9 * SAMPLES
    seen = Counter(second if second in expected else "other" for first, second, _ in outputs if first == certain)
    expected["other"] = 1 - sum(expected.values())
    total = seen.total()
    print({token: (round(seen[token] / total, 3), round(share, 3)) for token, share in expected.items()}, total)
    assert total > 0.6 * SAMPLES
    chi_square = sum((seen[token] - total * share) ** 2 / (total * share) for token, share in expected.items())
    assert chi_square < CHI_SQUARE_LIMIT
