"""Under seeded random traffic, every request gets plain vLLM's tokens and log-probabilities.

`make test-random` runs every case, and CI those marked `short`. AGSPEC_TEST_SEED chooses other traffic, and
AGSPEC_TEST_BURSTS more or less of it.
"""

import contextlib
import itertools
import os
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest

from agspec_adapters.vllm import versions
from agspec_cli.verify.comparison import FLOAT32_TOLERANCE
from agspec_cli.verify.traffic import BURST_SIZE
from harness import engines, random_traffic, steps, tiny_models
from harness.sidecars import Stubs

pytestmark = pytest.mark.vllm

FAMILIES = ("dense", "moe", "window", "gdn", "mamba2", "conv", "mla")
BURSTS = int(os.environ.get("AGSPEC_TEST_BURSTS", 5))
SIXTEEN_BIT_TOLERANCE = 0.1
# The interpreter's time goes by the size of a recurrent state. A GPU's kernels take only the usual size.
SMALL_GDN = {} if engines.ON_GPU else {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": 32}


class Case(NamedTuple):
    family: str
    graphs: str
    option: str = "alone"
    """Or `drafter`, which is the family's MTP head, or EAGLE where it has none; or `sync`, `tp2` or `replayssm`."""

    def __str__(self):
        return "-".join(self)


SHORT = [Case("mla", "uniform"), Case("gdn", "ragged", "drafter")]
OTHERS = [
    *(Case(family, "ragged", "sync") for family in ("dense", "gdn")),
    Case("mla", "uniform", "sync"),
    Case("dense", "ragged", "tp2"),
    Case("dense", "uniform", "tp2"),
    Case("gdn", "ragged", "replayssm"),
    Case("mamba2", "uniform", "replayssm"),
]
GRID = itertools.starmap(Case, itertools.product(FAMILIES, ("ragged", "uniform", "piecewise"), ("alone", "drafter")))
CASES = sorted([*GRID, *OTHERS], key=lambda case: (FAMILIES.index(case.family), case.option == "tp2"))


@pytest.fixture(scope="module")
def plain_engines():
    """Gives a family's plain engine, and keeps it until another is asked for."""
    with tempfile.TemporaryDirectory() as models, contextlib.ExitStack() as stack:
        running = {}

        def engine_for(family, ranks):
            if (family, ranks) not in running:
                stack.close()
                running.clear()
                arguments, drafter = _model(Path(models, family), family)
                arguments["tensor_parallel_size"] = ranks
                # On a CPU, plain vLLM's V1 runner fails if it reads a seeded request's prompt in chunks.
                whole_prompts = {} if engines.uses_v2_runner() else {"max_num_batched_tokens": 2048}
                plain = stack.enter_context(engines.running(arguments | whole_prompts))
                running[family, ranks] = plain, arguments, drafter
            return running[family, ranks]

        yield engine_for


def _model(folder, family):
    method = "mtp" if family in tiny_models.MTP_HEADS else "eagle"
    arguments, drafter = tiny_models.with_drafter(folder, method, family, **SMALL_GDN if family == "gdn" else {})
    arguments |= {"max_num_batched_tokens": 160, "enable_prefix_caching": True}
    if engines.ON_GPU:
        return arguments | {"dtype": "bfloat16"}, drafter
    return arguments | {"block_size": 16 if family == "mla" else 32}, drafter


@pytest.fixture
def play(folder, monkeypatch, plain_engines):
    """Returns the engine's set-up, the counts of what the traffic made it do, and its steps."""

    def run(case, bursts=BURSTS):
        if case == SHORT[0]:  # Its back end has the most rules about a batch's order, and its steps are quick.
            bursts *= 3
        if case.option == "tp2":
            engines.allow_two_ranks(monkeypatch)
        plain, arguments, drafter = plain_engines(case.family, 2 if case.option == "tp2" else 1)
        arguments = arguments | engines.with_graphs(case.graphs, monkeypatch)
        arguments |= {
            "drafter": {"speculative_config": drafter},
            "sync": {"async_scheduling": False},
            "replayssm": {"use_replayssm": True},
        }.get(case.option, {})
        monkeypatch.delenv("AGSPEC_GOVERNOR")
        monkeypatch.setenv("AGSPEC_STEP_TIMEOUT_MS", str(random_traffic.TIMEOUT_MS))
        # The self-check is slow in the interpreter, so one case of each family has it. GDN has tests of its own.
        if case[1:] != ("ragged", "alone") or case.family == "gdn":
            monkeypatch.setenv("AGSPEC_SELF_CHECK", "0")
        log = steps.Log(folder, monkeypatch) if engines.uses_v2_runner() else None
        seed = int(os.environ.get("AGSPEC_TEST_SEED", zlib.crc32(str(case).encode())))
        # ReplaySSM's kernel for GDN multiplies in float16.
        is_rounded = engines.ON_GPU or case == ("gdn", "ragged", "replayssm")
        tolerance = SIXTEEN_BIT_TOLERANCE if is_rounded else FLOAT32_TOLERANCE
        stubs = Stubs(folder)
        with engines.running(arguments, stubs.socket) as ours:
            setup = ours.call(engines.setup_of)
            if log:
                log.take()
            counts = random_traffic.compare(ours, plain, stubs, seed, bursts, tolerance)
        print(f"\n{case}, seed {seed}, width {setup.width}: {dict(counts)}")
        assert counts["requests"] == bursts * BURST_SIZE
        assert bursts < counts["accepted"] < counts["drafted"]
        return setup, counts, log and log.take()

    return run


def _marked(case):
    return pytest.param(case, id=str(case), marks=[pytest.mark.short] * (case in SHORT))


@pytest.mark.v2
@pytest.mark.parametrize("case", [_marked(case) for case in CASES])
def test_every_request_gets_plain_vllms_tokens(play, case):
    if case == ("gdn", "ragged", "replayssm") and not versions.gdn_replay_width(versions.installed_version()):
        pytest.skip("needs vLLM 0.36")
    setup, _, found = play(case)
    # vLLM's back ends for short convolutions and for MLA on Hopper replay only drafts of one length.
    graphs = "uniform" if case.graphs == "ragged" and case.family in ("conv", "mla") else case.graphs
    if case.option == "sync" and graphs == "uniform":
        graphs = "piecewise"
    assert setup.graphs == graphs
    if graphs != "piecewise":
        undrafted = [step for step in found.model if step.decodes and step.tokens == step.requests]
        assert {step.query_len for step in undrafted} <= {1}
    if case.option != "sync":
        assert steps.replayed_fraction(found.model, "PIECEWISE" if graphs == "piecewise" else "FULL") >= 0.95


@pytest.mark.skipif("engines.uses_v2_runner()", reason="needs vLLM 0.32 or older")
@pytest.mark.parametrize("family", ["dense", *(pytest.param(each, marks=pytest.mark.slow) for each in FAMILIES[1:3])])
def test_the_same_holds_on_the_v1_runner(play, family):
    _, counts, _ = play(Case(family, "none"), bursts=6 * BURSTS)
    assert all(counts[name] for name in ("preemptions", "aborts", "cached_tokens", "drafts came late"))


@pytest.mark.v2
@pytest.mark.slow
@pytest.mark.skipif(engines.ON_GPU, reason="these faults need exact tokens, or the rig's stand-ins")
@pytest.mark.parametrize(
    ("case", "fault"),
    [
        (SHORT[0], "prompt_sorted_before_decodes"),
        (SHORT[0], "fresh_tensor"),
        (SHORT[0], "seeds_verified_by_chance"),
        (SHORT[1], "gates_not_kept"),
    ],
    ids=str,
)
def test_the_short_run_finds_a_planted_fault(play, monkeypatch, plain_engines, case, fault):
    plain_engines(case.family, 1)  # It starts without the fault.
    monkeypatch.setenv("AGSPEC_TEST_FAULT", fault)
    with pytest.raises(AssertionError, match=r"with AGSPEC_TEST_SEED=\d+, burst") as failure:
        play(case)
    print(str(failure.value)[:200])
