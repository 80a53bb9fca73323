"""Times steps, so that the cost model starts from this model on this hardware."""

import random
import time
from collections.abc import Sequence

import numpy as np
import torch

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.worker.self_check import trials
from agspec_adapters.vllm.worker.self_check.dummy_requests import DummyRequest, DummyRequests
from agspec_adapters.vllm.worker.self_check.dummy_runner import Draft, DummyRunner
from agspec_proto.v1.engine_pb2 import StepTiming

_WAIT_ROUNDS, _WAIT_STEPS = 3, 5


def time_steps(
    dummy_runner: DummyRunner, requests: DummyRequests, planned: trials.Trials, sizes: Sequence[int]
) -> list[StepTiming]:
    """Graphs are filled to the brim and barely, in turn, which tells a real token's cost from padding's."""
    undrafted = [
        requests.short[:1],
        requests.short[: (len(requests.short) + 1) // 2],
        requests.short,
        requests.all[-1:],
    ]
    steps = [dict.fromkeys(group, Draft()) for group in undrafted * 2]
    for number, (before, size) in enumerate(zip([1, *sizes], sizes, strict=False)):
        # A draft that is wrong at once costs the same, and uses up little of the text.
        steps.append(planned.filling(before + 1 if number % 2 else size, few_requests=number % 3 > 0, wrong_at=0))
    # Some attention kernels split a long context among the GPU's processors only in a step without drafts.
    steps += [planned.shortest_draft(request) for request in requests.long * 2]
    random.Random(0).shuffle(steps)  # Or a drift in speed would pass for the cost of tokens.
    timings = []
    for step in filter(None, steps):
        dummy_runner.prepare({request: 1 + draft.length for request, draft in step.items()})
        started = time.perf_counter()
        rows = dummy_runner.step(step)
        torch.accelerator.synchronize()  # For the model drafter.
        timings.append(
            StepTiming(
                micros=round(1e6 * min(time.perf_counter() - started, 60)),
                requests=len(step),
                drafting_requests=sum(draft.length > 0 for draft in step.values()),
                drafted_tokens=trials.tokens(step) - len(step),
                context_tokens=sum(row.position for row in rows),
            )
        )
    return timings


def wait_cost(dummy_runner: DummyRunner, requests: DummyRequests) -> float:
    """Returns the fraction by which one request's step is longer when it is waited for, as in asking for a draft."""
    group = requests.short[:1]
    rounds = [[_step_s(dummy_runner, group, waits=waits) for waits in (False, True)] for _ in range(_WAIT_ROUNDS)]
    ahead, waiting = map(min, zip(*rounds, strict=True))
    return float(max(waiting / ahead - 1, 0))


def _step_s(dummy_runner: DummyRunner, group: Sequence[DummyRequest], *, waits: bool) -> float:
    dummy_runner.prepare(dict.fromkeys(group, _WAIT_STEPS))
    outputs, ends = [], []
    for _ in range(_WAIT_STEPS):
        outputs.append(versions.sampled_output(dummy_runner.launch(dict.fromkeys(group, Draft()))))
        for output in outputs if waits else outputs[:-1]:
            output.copy_event.synchronize()
        if waits:
            dummy_runner.proposal(group[0])
        ends.append(time.perf_counter())
    torch.accelerator.synchronize()
    return float(np.median(np.diff(ends[1:])))
