"""Times steps at start-up, so that the sidecar's estimate of a drafted token's cost fits this model and hardware."""

import itertools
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

_WAIT_ROUNDS = 3
_WAIT_STEPS = 5


def time_steps(
    dummy_runner: DummyRunner, requests: DummyRequests, planned: trials.Trials, sizes: Sequence[int]
) -> list[StepTiming]:
    """Returns the timings of steps without drafts, and of one step with drafts for each CUDA graph's size in tokens.

    The dummy requests are forced along a fixed text, and `planned` divides a step's tokens among them.
    """
    undrafted = [
        requests.short[:1],
        requests.short[: (len(requests.short) + 1) // 2],
        requests.short,
        requests.all[-1:],  # The last request has the longest context.
    ]
    steps = [dict.fromkeys(group, Draft()) for group in undrafted * 2]
    for number, (smaller_size, size) in enumerate(itertools.pairwise([1, *sizes])):
        # Graphs are filled completely and barely in turn, which tells a real token's cost from that of padding.
        tokens = size if number % 2 == 0 else smaller_size + 1
        # A draft whose first token is wrong costs as much as a right one, and uses up little of the text.
        steps.append(planned.filling(tokens, few_requests=number % 3 > 0, wrong_at=0))
    # Some attention kernels split a long context among the GPU's processors only in a step without drafts.
    steps += [planned.shortest_draft(request) for request in requests.long * 2]
    random.Random(0).shuffle(steps)  # In a fixed order, a drift in speed would pass for the cost of tokens.
    timings = []
    for step in filter(None, steps):
        dummy_runner.prepare({request: 1 + draft.length for request, draft in step.items()})
        started = time.perf_counter()
        rows = dummy_runner.step(step)
        torch.accelerator.synchronize()  # The model drafter may still be running.
        timings.append(
            StepTiming(
                micros=round(1e6 * min(time.perf_counter() - started, 60)),
                requests=len(step),
                drafting_requests=sum(1 for draft in step.values() if draft.length > 0),
                drafted_tokens=trials.tokens(step) - len(step),
                context_tokens=sum(row.position for row in rows),
            )
        )
    return timings


def wait_cost(dummy_runner: DummyRunner, requests: DummyRequests) -> float:
    """Returns the fraction by which a lone request's step grows if the host waits for its tokens, as drafting must."""
    group = requests.short[:1]
    ahead_s = []
    waiting_s = []
    for _ in range(_WAIT_ROUNDS):
        ahead_s.append(_step_s(dummy_runner, group, waits=False))
        waiting_s.append(_step_s(dummy_runner, group, waits=True))
    return max(min(waiting_s) / min(ahead_s) - 1, 0.0)


def _step_s(dummy_runner: DummyRunner, group: Sequence[DummyRequest], *, waits: bool) -> float:
    """Returns a step's median time, when the host either waits for each step or stays one step ahead."""
    dummy_runner.prepare(dict.fromkeys(group, _WAIT_STEPS))
    outputs = []
    ends = []
    for _ in range(_WAIT_STEPS):
        outputs.append(versions.sampled_output(dummy_runner.launch(dict.fromkeys(group, Draft()))))
        awaited = outputs if waits else outputs[:-1]
        for output in awaited:
            output.copy_event.synchronize()
        if waits:
            dummy_runner.proposal(group[0])  # A wait for drafts also copies the model drafter's tokens to the host.
        ends.append(time.perf_counter())
    torch.accelerator.synchronize()
    return float(np.median(np.diff(ends[1:])))
