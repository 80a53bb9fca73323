"""Which steps get a full CUDA graph.

The CPU rig can capture none, so there vLLM's real graph manager and back ends make their lists for a GPU's
settings, and the test asks what they would replay. `make test-gpu` looks at real steps.
"""

import random
from collections import Counter
from unittest import mock

import pytest

from harness import drafts, engines, tiny_models
from harness.sidecars import Stubs

pytestmark = [pytest.mark.vllm, pytest.mark.v2]
SEATS, MAX_TOKENS = 64, 512


def dispatch_as_on_a_gpu(llm, support, lora=False, mode="FULL_AND_PIECEWISE"):
    """Returns the plan, and for some decode steps within MAX_TOKENS their tokens and what they would replay."""
    from vllm.config import CUDAGraphMode
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder
    from vllm.v1.worker.gpu import cudagraph_utils

    from agspec_adapters.vllm.graphs import Graphs

    runner = engines.core_of(llm).model_executor.driver_worker.model_runner
    config, compilation = runner.vllm_config, runner.compilation_config

    def initialize():
        runner.cudagraph_manager = cudagraph_utils.ModelCudaGraphManager(
            config,
            runner.device,
            compilation.cudagraph_mode,
            config.get_decode_cudagraph_query_lens(runner.decode_query_len),
        )
        runner.speculator.init_cudagraph_manager(compilation.cudagraph_mode)

    unset = dict.fromkeys(name for name in vars(compilation) if "cudagraph_capture" in name)
    with (
        mock.patch.multiple(compilation, cudagraph_mode=CUDAGraphMode[mode], **unset),
        mock.patch.multiple(runner, initialize_kv_cache=initialize, cudagraph_manager=None, lora_config=lora),
        mock.patch.object(config.model_config, "enforce_eager", False),
        mock.patch.object(config.speculative_config, "enable_adaptive_verification", False),
        mock.patch.object(CPUAttentionMetadataBuilder, "_cudagraph_support", AttentionCGSupport[support]),
        mock.patch.object(cudagraph_utils, "current_platform"),
    ):
        config._set_cudagraph_sizes()
        graphs = Graphs(runner)
        runner.initialize_kv_cache()
        managers, plan, chance, replayed = [runner.cudagraph_manager], graphs.plan, random.Random(0), []
        if hasattr(runner.speculator, "prefill_cudagraph_manager"):
            managers.append(runner.speculator.prefill_cudagraph_manager)
        for manager in managers:
            manager._graphs_captured = True
            assert max(each.num_tokens for descs in manager._capture_descs.values() for each in descs) <= MAX_TOKENS
        for requests in range(1, SEATS + 1):
            ragged = [chance.randrange(runner.decode_query_len) // chance.randint(1, 9) for _ in range(requests)]
            for lens in [[length] * requests for length in plan.uniform_lens or (0,)] + [ragged] * (
                not plan.uniform_lens
            ):
                if (tokens := requests + sum(lens)) <= MAX_TOKENS:
                    uniform = lens[0] + 1 if len(set(lens)) == 1 else None
                    for manager in managers:
                        graph = manager.dispatch(requests, tokens, uniform, 0, max_query_len=1 + max(lens))
                        replayed.append(graph.cg_mode.name)
        return plan, Counter(replayed), config.speculative_config.enable_adaptive_verification


@pytest.mark.skipif(engines.ON_GPU, reason="the next test looks at real graphs")
@pytest.mark.parametrize("name", ["dense", "gdn"])
def test_every_decode_step_would_replay_a_full_graph(folder, name):
    arguments = tiny_models.arguments(folder, name) | {"max_num_seqs": SEATS, "spec_tokens": 15}
    with engines.running(arguments, Stubs(folder).socket) as engine:
        for setting, kind, tells_back_ends in [
            (("ALWAYS",), "ragged", True),  # As FlashAttention 3 is.
            (("ALWAYS", True), *(("ragged", False) if name == "dense" else ("uniform", False))),
            (("UNIFORM_BATCH",), "uniform", False),  # As FlashAttention 2 and FlashMLA are.
        ]:
            plan, replayed, flag = engine.call(dispatch_as_on_a_gpu, *setting)
            assert (plan.kind, flag, list(replayed)) == (kind, tells_back_ends, ["FULL"])
            assert replayed["FULL"] > 100
        assert plan.uniform_lens == (0, 1, 3, 7, 15)
        plan, replayed, _ = engine.call(dispatch_as_on_a_gpu, "ALWAYS", False, "PIECEWISE")
        assert (plan.kind, list(replayed)) == ("piecewise", ["PIECEWISE"])


@pytest.mark.skipif(engines.ON_GPU, reason="it stands in for a GPU")
def test_so_would_a_model_drafters_pass_over_the_verified_draft(folder):
    arguments, speculation = tiny_models.with_drafter(folder, "mtp")
    arguments |= {"max_num_seqs": SEATS, "speculative_config": speculation}
    with engines.running(arguments, Stubs(folder).socket) as engine:
        for support, kind in [("ALWAYS", "ragged"), ("UNIFORM_BATCH", "uniform")]:
            plan, replayed, _ = engine.call(dispatch_as_on_a_gpu, support)
            assert (plan.kind, list(replayed)) == (kind, ["FULL"])


def count_replays(llm):
    manager = engines.core_of(llm).model_executor.driver_worker.model_runner.cudagraph_manager
    llm.replayed, dispatch = Counter(), manager.dispatch

    def dispatch_and_count(*args, **options):
        graph = dispatch(*args, **options)
        llm.replayed[graph.cg_mode.name] += 1
        return graph

    manager.dispatch = dispatch_and_count


def replays(llm):
    return llm.replayed


@pytest.mark.skipif(not engines.ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_on_a_gpu_only_prompts_miss_the_full_graphs(folder, name):
    """In bfloat16, which the default back ends need. Near-ties may flip there, so the drafts are arbitrary."""
    arguments, stubs = tiny_models.arguments(folder, name, head_dim=64) | {"dtype": "bfloat16"}, Stubs(folder)
    sidecar = drafts.Scripted(lambda tokens, limit: tokens[-1:] * min(limit, len(tokens) % 7))
    with engines.running(arguments, stubs.socket) as engine:
        engine.call(count_replays)
        _, counts = drafts.decode(engine, stubs, sidecar, [[3, 4], [5, 6, 7], [8] * 9], max_tokens=60, ignore_eos=True)
        replayed = engine.call(replays)
    assert counts["drafted"] > 20
    assert replayed.total() - replayed["FULL"] <= 3 < replayed["FULL"]
