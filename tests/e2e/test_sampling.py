"""At temperature 1 and with n > 1, drafts leave the distribution unchanged."""

import math
from collections import Counter

import pytest

from agspec_cli.bench import stand_in
from harness import engines
from harness.sidecars import Scripted, Stubs

# 0.32's CPU build gets no drafts for sampled requests.
pytestmark = [pytest.mark.vllm, pytest.mark.v2, pytest.mark.short]

# Dummy weights are so small that every logit is about 0, so a bias sets each position's distribution.
SHARES = {0: 0.5, 1: 0.3, 2: 0.15, 3: 0.05}
CHI_SQUARE_LIMIT = 16.3  # Three degrees of freedom, p = 0.001.


def test_a_drafted_token_is_sampled_as_often_as_the_model_would(folder, monkeypatch):
    monkeypatch.setenv("AGSPEC_SELF_CHECK", "0")
    stubs = Stubs(folder)
    arguments = {
        "model": str(stand_in.write_model(folder / "model", vocab_size=128)),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": 512,  # vLLM's warm-up writes six drafts' worth of tokens, whatever this limit is.
        "max_num_seqs": 16,
        "kv_cache_memory_bytes": 1 << 26,
    }
    with (
        Scripted(lambda tokens, limit: [1, 1][:limit]).serving(stubs.engine_socket),
        engines.running(arguments, stubs.socket) as engine,
    ):
        bias = {token: 30 + math.log(share) for token, share in SHARES.items()}
        outputs = engine.generate([[0]] * 4, n=4, temperature=1, logit_bias=bias, max_tokens=48, ignore_eos=True)
        counts = engine.counts()

    assert len(set(map(tuple, outputs))) == 16
    seen = Counter(token for output in outputs for token in output)
    total = seen.total()
    print({token: round(seen[token] / total, 3) for token in SHARES}, total, counts)
    assert counts["drafted"] > total > counts["accepted"] > 100
    chi_square = sum((seen[token] - total * share) ** 2 / (total * share) for token, share in SHARES.items())
    assert chi_square < CHI_SQUARE_LIMIT
