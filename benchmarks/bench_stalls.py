"""The two times at which a step has most to wait for: everyone copying at once, and a huge session closing."""

import argparse
import contextlib
import json
import random
import statistics
import time

import steppers
from agspec_adapters.engine.link import Row
from agspec_proto import endpoints
from agspec_proto.tags import Tags
from agspec_proto.v1 import sessions_pb2
from agspec_proto.v1.sessions_pb2_grpc import SessionServiceStub
from bench_step import Bench, percentile_us
from steppers import Request, Sidecar, take_turns

BATCH = 128
STEPS = 150
GAP_S = 0.02
HUGE_TOKENS = 1_000_000
CLOSES = 5


def everyone_copying(text: list[int]) -> dict[str, float]:
    """Returns the step times of a batch in which each request types its own prompt again."""
    length = (steppers.WARM_UP_STEPS + STEPS + 1) * (steppers.MAX_DRAFT_LEN + 1)
    prompts = [text[number * 4000 :][:length] for number in range(BATCH)]
    requests = [Request(2 * prompt, length) for prompt in prompts]
    with contextlib.ExitStack() as stack:
        seconds = take_turns({"": Sidecar(stack, requests, "--cost", "light").step}, STEPS, GAP_S)[""]
    written = statistics.fmean(len(each.tokens) - length for each in requests) / (steppers.WARM_UP_STEPS + STEPS)
    return {"p50_us": percentile_us(seconds, 50), "p99_us": percentile_us(seconds, 99), "tokens": round(written, 1)}


def closing(bench: Bench) -> dict[str, float]:
    """Returns the longest step as a huge session is freed. It is closed while a request runs, so a step frees it."""

    def longest_step() -> float:
        seconds = []
        for _ in range(30):
            time.sleep(0.001)
            seconds.append(sidecar.step())
        return max(seconds)

    usual = []
    worst = []
    with contextlib.ExitStack() as stack:
        sidecar = Sidecar(stack, bench.requests(1))
        stub = SessionServiceStub(stack.enter_context(endpoints.connect(sidecar.socket)))
        for number in range(1, CLOSES + 1):
            secret = steppers.secret_of(number)
            tokens = random.Random(number).choices(range(99_000), k=HUGE_TOKENS)
            sidecar.link.add("huge", Tags(secret), tokens)
            sidecar.wait_started("huge")
            stub.CloseSession(sessions_pb2.CloseSessionRequest(secret=secret))
            longest_step()
            usual.append(longest_step())
            sidecar.link.send([Row("huge", 0, 0)])  # The request has verified no drafted tokens, and asks for none.
            time.sleep(0.01)
            sidecar.link.end("huge", 0)
            worst.append(longest_step())
    return {
        "longest_step_us": round(1e6 * statistics.median(worst)),
        "otherwise_us": round(1e6 * statistics.median(usual)),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    bench = Bench(steps=1000, gap_s=0)
    print(json.dumps({"everyone_copying": everyone_copying(bench.text), "closing": closing(bench)}))


if __name__ == "__main__":
    main()
