"""How `agspec verify` tells faults from rounding, and what its traffic holds."""

import copy
import random
import subprocess
from collections import Counter

import pytest

from agspec_cli.verify.comparison import Reply
from agspec_cli.verify.traffic import Limits, Request, Traffic
from agspec_cli.verify.verdict import Outcome, Result, judge
from harness import BIN, free_port

LIMITS = Limits(width=64, depth=3, block_size=16, graph_sizes=[40], max_model_len=200)


def results(rounding, *, temperature=0, accepted=10):
    """Of a sound server. Token 0 is always the likeliest by far, and token 1 the next."""
    chance = random.Random(0)

    def reply(end=""):
        rows = [{token: -10 * token + chance.gauss(0, rounding) for token in range(3)} for _ in range(20)]
        return Reply([0] * 20, rows, end)

    requests = [Request(number, (1, 2), {"temperature": temperature}, 0, None, ()) for number in range(10)]
    return [Result(request, reply("length"), reply(), reply("length"), reply(), accepted) for request in requests]


@pytest.mark.parametrize(
    ("rounding", "outcome"), [(0, Outcome.PASS), (1e-6, Outcome.PASS), (0.05, Outcome.PASS), (1, Outcome.CANNOT_TELL)]
)
def test_rounding_is_no_failure_but_can_be_too_coarse_to_pass(rounding, outcome):
    assert judge(results(rounding)).outcome is outcome


def test_without_drafts_it_cannot_tell():
    assert judge(results(1e-6, accepted=0)).outcome is Outcome.CANNOT_TELL


@pytest.mark.parametrize("rounding", [1e-6, 0.02])
@pytest.mark.parametrize("side", ["drafted", "undrafted"])
def test_one_wrong_position_fails_and_names_its_request(rounding, side):
    found = results(rounding)
    getattr(found[4], side).logprobs[7][1] += 6
    verdict = judge(found)
    assert (verdict.outcome, verdict.request.number) == (Outcome.FAIL, 4)
    assert "at token 7" in verdict.reason


def test_an_accepted_token_that_was_not_the_likeliest_fails():
    found = results(0.05)
    found[2].drafted.tokens[19] = found[2].drafted_reference.tokens[19] = 1
    assert judge(found).reason == "token 19 is 1, although the model found another likelier"


def test_tokens_after_the_end_fail():
    found = results(0.05)
    found[2].drafted.tokens.append(0)
    assert judge(found).reason.startswith("it ends after 21 tokens")


@pytest.mark.parametrize(("rounding", "outcome"), [(1e-6, Outcome.FAIL), (0.05, Outcome.PASS)])
def test_changed_samples_fail_only_where_rounding_cannot_explain_them(rounding, outcome):
    found = results(rounding, temperature=1)
    for each in found[:3]:
        each.drafted.tokens[19] = each.drafted_reference.tokens[19] = 1
    assert judge(found).outcome is outcome


def bursts(seed, count):
    traffic = Traffic(seed, LIMITS, range(100, 200))
    for _ in range(count):
        for request in traffic.burst():
            traffic.answered(request, [7] * request.options["max_tokens"])
            yield copy.deepcopy(request)


def test_a_seed_repeats_its_traffic():
    assert list(bursts(1, 5)) == list(bursts(1, 5)) != list(bursts(2, 5))


@pytest.mark.parametrize("seed", range(5))
def test_the_traffic_fits_the_model_and_keeps_to_its_edges(seed):
    requests = list(bursts(seed, 30))
    assert max(len(each.prompt) + each.options["max_tokens"] for each in requests) == LIMITS.max_model_len
    lengths = Counter(len(each.prompt) for each in requests)
    assert min(lengths[edge] for edge in (1, 4, 16, 40, 65)) > 3 * max(lengths[other] for other in (10, 30, 45))
    assert sum(7 in each.prompt for each in requests) > 30  # These go on from an earlier reply.


@pytest.mark.parametrize(
    ("url", "code", "said"), [(None, 2, "--url"), ("http://me:hunter2@127.0.0.1:{port}/v1", 1, "Connection refused")]
)
def test_a_missing_server_is_named_in_one_message(url, code, said):
    flags = ["--url", url.format(port=free_port())] if url else []
    result = subprocess.run([BIN / "agspec", "verify", *flags], capture_output=True, text=True, timeout=60)
    assert result.returncode == code
    assert said in result.stderr
    assert "Traceback" not in result.stderr
    assert "hunter2" not in result.stderr
