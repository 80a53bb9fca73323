"""Real vLLM engines, each in a process of its own. They run whichever vLLM is first on the path."""

import atexit
import contextlib
import gc
import importlib.util
import multiprocessing
import os
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import pytest

from agspec_adapters.vllm import engine_arguments
from agspec_adapters.vllm.versions import has_v2_runner, installed_version
from harness import SMOL, smol_revision

ON_GPU = os.environ.get("AGSPEC_TEST_GPU") == "1"
"""Set by `make test-gpu`."""

_llm = None

# Importing vLLM takes as long as starting a tiny engine, so engines are forked from a process that has done it.
_FORKED = multiprocessing.get_context("forkserver")
_FORKED.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.engine.core", "pytest", "agspec_adapters.vllm"])


def uses_v2_runner():
    """False without vLLM, so that the quick tests can be collected."""
    return bool(importlib.util.find_spec("vllm")) and has_v2_runner(installed_version())


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def with_link(llm, function):
    """Calls `function(link)` in the process that talks to the sidecar."""
    if sync := getattr(core_of(llm).scheduler, "_sync", None):
        return function(sync.link)
    return llm.collective_rpc(lambda worker: worker._fast.pipeline and function(worker._fast.pipeline.link))[0]


def is_connected(llm):
    return with_link(llm, lambda link: bool(link._connector.connection and link._connector.connection.is_open))


def setup_of(llm):
    """The EngineSetup that it registers with."""
    return with_link(llm, lambda link: link._connector._registration.setup)


def allow_two_ranks(monkeypatch):
    if ON_GPU:
        import torch

        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # By default it wants a NUMA node for each rank.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def with_graphs(kind, monkeypatch):
    """The engine's arguments for it."""
    if kind == "uniform" and ON_GPU:
        return {"attention_config": {"backend": "FLASH_ATTN", "flash_attn_version": 2}}
    monkeypatch.setenv("AGSPEC_TEST_ATTENTION", "UNIFORM_BATCH" if kind == "uniform" else "ALWAYS")
    return {"compilation_config": {"cudagraph_mode": "PIECEWISE"}} if kind == "piecewise" else {}


def is_fast(llm):
    return core_of(llm).batch_queue is not None


def begin(llm, prompt, params):
    """Starts a request that the test then steps, so that it can cause a fault in between."""
    from vllm import SamplingParams

    llm.llm_engine.add_request("stepped", {"prompt_token_ids": prompt}, SamplingParams(temperature=0, **params))


def step(llm):
    assert llm.llm_engine.has_unfinished_requests()
    return llm.llm_engine.step()


def finish(llm):
    while True:
        for output in step(llm):
            if output.finished:
                return list(output.outputs[0].token_ids)


def drain(llm):
    """Runs the steps that follow the last request's end, as a server would."""
    while core_of(llm).scheduler.has_requests() or core_of(llm).batch_queue:
        core_of(llm).step_fn()


class Engine:
    def __init__(self, pool):
        self._pool = pool

    def submit(self, prompts, **params):
        return self._pool.submit(_generate, prompts, params)

    def generate(self, prompts, **params):
        """The output tokens for each prompt of tokens. Greedy unless `params` say otherwise."""
        return self.submit(prompts, **params).result(900)

    def counts(self):
        """vLLM's own counters, and the plugin's failures by reason."""
        return self._pool.submit(_counts).result(60)

    def call(self, function, *arguments):
        return self._pool.submit(_call, function, arguments).result(1800)


@contextlib.contextmanager
def running(arguments, socket=None, merge=True, before=None):
    """With the plugin if there is a socket, and otherwise plain. `before` is called in its process first."""
    if arguments["model"] == SMOL:
        arguments = arguments | {"revision": smol_revision()}
    with process(before) as pool:
        pool.submit(_start, arguments, str(socket or ""), merge).result(900)
        yield Engine(pool)


@contextlib.contextmanager
def process(before=None):
    """A pool of one process for vLLM. With `before`, it has imported nothing when that function is called."""
    if before:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), before) as pool:
            yield pool
        return
    with ProcessPoolExecutor(1, _FORKED, _take_environment, [dict(os.environ)]) as pool:
        try:
            yield pool
        finally:
            with contextlib.suppress(BrokenProcessPool):
                pool.submit(_shut_down).result(120)


def _take_environment(variables):
    """A forked process starts with the variables of the test that first needed one."""
    for name in os.environ.keys() - variables.keys():
        if name.startswith(("AGSPEC_", "VLLM_")):
            del os.environ[name]
    os.environ.update(variables)
    gc.freeze()  # vLLM's collections would otherwise walk every imported module.


def _shut_down():
    """vLLM stops its workers in exit handlers, which a forked process does not run."""
    atexit._run_exitfuncs()


def _start(arguments, socket, merge):
    global _llm
    os.environ.update(AGSPEC_SOCKET=socket, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    # The long time-out keeps a busy machine from dropping the drafts that a test counts on.
    os.environ.setdefault("AGSPEC_STEP_TIMEOUT_MS", "2000")
    from vllm import LLM

    # A plain engine is the reference, so it runs without graphs. The CPU build has none, and would compile instead.
    is_eager = not (socket and uses_v2_runner())
    arguments = {"dtype": "float32", "enforce_eager": is_eager, "disable_log_stats": False} | arguments
    _llm = LLM(**engine_arguments(**arguments) if socket and merge else arguments)
    if socket and not {"AGSPEC_TEST_FAULT", "AGSPEC_STEP_DOWN", "AGSPEC_TEST_MAY_STEP_DOWN"} & os.environ.keys():
        # It would hide a fault from the test.
        assert not setup_of(_llm).stepped_down, setup_of(_llm).stepped_down


def _generate(prompts, params):
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    if schema := params.pop("schema", None):
        params["structured_outputs"] = StructuredOutputsParams(json=schema)
    inputs = [prompt if isinstance(prompt, dict) else {"prompt_token_ids": list(prompt)} for prompt in prompts]
    lora = LoRARequest("adapter", 1, params.pop("lora")) if "lora" in params else None
    results = _llm.generate(inputs, SamplingParams(**{"temperature": 0} | params), use_tqdm=False, lora_request=lora)
    return [list(output.token_ids) for result in results for output in result.outputs]


def _counts():
    metrics = {metric.name: getattr(metric, "value", None) for metric in _llm.get_metrics()}
    return {
        "drafted": metrics["vllm:spec_decode_num_draft_tokens"],
        "accepted": metrics["vllm:spec_decode_num_accepted_tokens"],
        "preemptions": metrics["vllm:num_preemptions"],
        **(with_link(_llm, lambda link: dict(link.failures.counts)) if os.environ["AGSPEC_SOCKET"] else {}),
    }


def _call(function, arguments):
    return function(_llm, *arguments)
