"""Real vLLM engines, each in a process of its own. They run whichever vLLM is first on the path."""

import contextlib
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from agspec_adapters.vllm.releases import engine_arguments, installed_version

_llm = None


def uses_v2_runner():
    """False without vLLM, so that the quick tests can be collected."""
    return bool(importlib.util.find_spec("vllm")) and "worker_cls" in engine_arguments(installed_version())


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
        return self._pool.submit(_call, function, arguments).result(900)


@contextlib.contextmanager
def running(arguments, socket=None):
    """With the plugin if there is a socket, and otherwise plain."""
    if socket:
        arguments = engine_arguments(installed_version()) | arguments
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        pool.submit(_start, arguments, str(socket or "")).result(900)
        yield Engine(pool)


def _start(arguments, socket):
    global _llm
    # The long time-out keeps a busy machine from dropping the drafts that a test counts on.
    os.environ.update(AGSPEC_SOCKET=socket, AGSPEC_STEP_TIMEOUT_MS="2000", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    _llm = LLM(dtype="float32", enforce_eager=True, disable_log_stats=False, **arguments)


def _generate(prompts, params):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    if schema := params.pop("schema", None):
        params["structured_outputs"] = StructuredOutputsParams(json=schema)
    inputs = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
    results = _llm.generate(inputs, SamplingParams(**{"temperature": 0} | params), use_tqdm=False)
    return [list(output.token_ids) for result in results for output in result.outputs]


def _counts():
    metrics = {metric.name: getattr(metric, "value", None) for metric in _llm.get_metrics()}
    scheduler = _llm.llm_engine.engine_core.engine_core.scheduler
    return {
        "drafted": metrics["vllm:spec_decode_num_draft_tokens"],
        "accepted": metrics["vllm:spec_decode_num_accepted_tokens"],
        "preemptions": metrics["vllm:num_preemptions"],
        **scheduler._link.failures.counts,
    }


def _call(function, arguments):
    return function(_llm, *arguments)
