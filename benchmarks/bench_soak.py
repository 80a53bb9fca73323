"""Run many logged sessions through one sidecar under a memory budget, and watch its memory and step time."""

import argparse
import itertools
import json
import logging
import random
import secrets
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from rich.console import Console
from rich.table import Table

import workloads
from agspec_adapters.client.session import EDIT_FORMATS, TOOL_CALL_FORMATS
from agspec_adapters.engine.connection import Connection
from agspec_adapters.failures import Failures
from agspec_cli.bench.race import calls_within
from agspec_cli.processes import start_sidecar, stop
from agspec_core.corpora.global_corpus import write_corpus
from agspec_core.offline.replay.score import NO_DRAFT, Verification, verify
from agspec_core.offline.trajectory import Episode, TokenizedCall
from agspec_proto import endpoints, lane
from agspec_proto.tags import Tags
from agspec_proto.v1 import engine_pb2
from agspec_proto.v1 import sessions_pb2 as pb
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub
from agspec_proto.v1.sessions_pb2_grpc import SessionServiceStub
from bench_step import resident_bytes

PERIODS = 10


@dataclass
class Agent:
    number: int
    episode: Episode
    opening: pb.OpenSessionRequest
    calls: Iterator[TokenizedCall]
    ready: Future[list[int] | None] = field(default_factory=Future)
    """The result is the current call's output once that call has started, or None once the session has ended."""
    position: int = 0
    last: Verification = NO_DRAFT
    """This says how many tokens of the agent's last draft were verified and accepted."""


@dataclass
class Period:
    """A period holds the measurements made while a tenth of the sessions start."""

    resident: list[int] = field(default_factory=list)
    row_seconds: list[float] = field(default_factory=list)
    steps: int = 0
    tokens: int = 0


class Soak:
    def __init__(self, socket: Path, pid: int, pool: ThreadPoolExecutor) -> None:
        self.failed_requests = 0
        self._pid = pid
        self._pool = pool
        self._sessions = SessionServiceStub(endpoints.connect(socket))
        registration = engine_pb2.RegisterEngineRequest(lane_version=lane.VERSION)
        self._engine = Connection(endpoints.engine_socket(socket), registration, Failures(logging.getLogger()))

    def run(self, episodes: Sequence[Episode], count: int, at_once: int) -> list[Period]:
        openings = [
            pb.OpenSessionRequest(
                edit_format=EDIT_FORMATS[each.trajectory.edit_format],
                tool_call_format=TOOL_CALL_FORMATS[each.trajectory.tool_call_format],
            )
            for each in episodes
        ]
        periods = [Period() for _ in range(PERIODS)]
        agents: dict[int, Agent] = {}
        started = 0
        while started < count or agents:
            while started < count and len(agents) < at_once:
                episode = episodes[started % len(episodes)]
                opening = pb.OpenSessionRequest(secret=secrets.token_hex(16))
                opening.MergeFrom(openings[started % len(episodes)])
                agent = Agent(started, episode, opening, iter(episode.calls))
                agents[started] = agent
                agent.ready = self._pool.submit(self._next_call, agent)
                started += 1
            ready = [agent for agent in agents.values() if agent.ready.done()]
            for agent in ready:
                if agent.ready.result() is None:
                    del agents[agent.number]
            decoding = [agent for agent in ready if agent.number in agents]
            if 2 * len(decoding) < len(agents):
                time.sleep(0.005)  # Most agents are in prefill.
            elif decoding:
                # What follows the last start is a ramp down, and is not recorded.
                self._step(decoding, periods[started * PERIODS // count] if started < count else Period())
        return periods

    def _next_call(self, agent: Agent) -> list[int] | None:
        secret = agent.opening.secret
        call = next(agent.calls, None)
        if call is None:
            if agent.number % 2:  # Half of the sessions are left open, as by an agent that crashed.
                self._sessions.CloseSession(pb.CloseSessionRequest(secret=secret))
            return None
        events = [pb.StreamEventsRequest(file_opened=pb.FileOpened(path=f.path, text=f.text)) for f in call.call.files]
        outputs = (result.text for result in call.call.results)
        events += [pb.StreamEventsRequest(tool_output=pb.ToolOutput(text=text)) for text in outputs]
        for event in events:
            event.secret = secret
        try:
            if call is agent.episode.calls[0]:
                self._sessions.OpenSession(agent.opening, timeout=60)
            list(self._sessions.StreamEvents(iter(events), timeout=60) if events else ())
            self._engine.start_request(agent.number, Tags(secret, call.call.role), call.prompt)
        except grpc.RpcError:
            self.failed_requests += 1
        agent.position = 0
        agent.last = NO_DRAFT
        return call.output.tolist()

    def _step(self, agents: list[Agent], period: Period) -> None:
        step = lane.Step(0)
        outputs = [agent.ready.result() or [] for agent in agents]
        for agent, output in zip(agents, outputs, strict=True):
            end = agent.position + agent.last.accepted + 1
            step.request_ids.append(agent.number)
            step.offsets.append(agent.position)
            step.token_counts.append(end - agent.position)
            step.verified_lens.append(agent.last.drafted)
            step.max_draft_lens.append(64)
            step.finished.append(int(end == len(output)))
            step.tokens += output[agent.position : end]
            agent.position = end
        start = time.perf_counter()
        self._engine.transport.send(step)
        answer = self._engine.transport.receive(60)
        if answer is None:
            raise TimeoutError("the sidecar does not answer")
        period.row_seconds.append((time.perf_counter() - start) / len(agents))
        period.resident.append(resident_bytes(self._pid))
        period.steps += len(agents)
        period.tokens += len(step.tokens)
        self.failed_requests += len(answer.lost_request_ids)
        drafted = iter(answer.tokens)
        for agent, output, length in zip(agents, outputs, answer.draft_lens, strict=True):
            agent.last = verify(list(itertools.islice(drafted, length)), output, agent.position)
            if agent.position == len(output):
                agent.ready = self._pool.submit(self._next_call, agent)


def first_calls(episode: Episode, tokens: int) -> Episode:
    return Episode(episode.trajectory, episode.calls[: max(1, calls_within(episode, tokens))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=workloads.folders)
    parser.add_argument("--sessions", type=int, default=2000)
    parser.add_argument("--at-once", type=int, default=256)
    parser.add_argument("--budget-mib", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=3000, help="a session ends before it writes more")
    parser.add_argument("--share", action="store_true")
    options = parser.parse_args()
    evals = (each for folder in options.workloads for each in workloads.episodes(folder / "eval.jsonl.gz"))
    episodes = [first_calls(each, options.tokens) for each in evals]
    random.Random(0).shuffle(episodes)

    budget = options.budget_mib << 20
    with tempfile.TemporaryDirectory(prefix="agspec-") as name, ThreadPoolExecutor(2) as pool:
        folder = Path(name)
        past = (
            call.output for each in options.workloads for session in workloads.history(each) for call in session.calls
        )
        write_corpus(folder / "corpus", past, workloads.tokenizer(), "tekken")
        with (folder / "log").open("wb") as log:
            flags = ["--tokenizer", "tekken", "--max-memory", str(budget), "--corpus", str(folder / "corpus")]
            if options.share:
                flags.append("--share")
            sidecar = start_sidecar(folder / "s", *flags, log=log)
        try:
            soak = Soak(folder / "s", sidecar.pid, pool)
            periods = [period for period in soak.run(episodes, options.sessions, options.at_once) if period.steps]
            with endpoints.connect(endpoints.engine_socket(folder / "s")) as channel:
                status = EngineServiceStub(channel).GetStatus(engine_pb2.GetStatusRequest())
        finally:
            stop(sidecar)

    table = Table("spell", "median MiB", "peak MiB", "p50 µs a request", "tokens/step")
    latencies = [statistics.median(period.row_seconds) for period in periods]
    for number, (period, latency) in enumerate(zip(periods, latencies, strict=True), 1):
        sizes = (f"{figure(period.resident) / (1 << 20):.0f}" for figure in (statistics.median, max))
        table.add_row(str(number), *sizes, f"{1e6 * latency:.1f}", f"{period.tokens / period.steps:.2f}")
    Console().print(table)
    third = max(1, len(periods) // 3)
    summary = {
        "rss_vs_budget": round(max(max(period.resident) for period in periods) / budget, 3),
        "failed_requests": soak.failed_requests,
        "tokens_per_step": round(sum(each.tokens for each in periods) / sum(each.steps for each in periods), 3),
        "latency_drift": round(statistics.fmean(latencies[-third:]) / statistics.fmean(latencies[:third]), 3),
        "requests": status.requests,
        "open_sessions": status.sessions,
        "evictions": dict(status.evictions),
        "refused_events": status.refused_events,
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
