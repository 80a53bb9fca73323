"""Runs jobs, each in new processes, so that nothing cached or learned survives."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

from agspec_adapters.vllm.bench.engine import Engine
from agspec_adapters.vllm.versions import has_v2_runner, installed_version
from agspec_cli.bench import stand_in
from agspec_cli.bench.agents import Agents, Job
from agspec_cli.bench.methods import POLICIES, Model
from agspec_cli.processes import end_with_parent, start_sidecar, stop
from agspec_proto import endpoints
from agspec_proto.settings import Settings
from agspec_proto.v1.engine_pb2 import EngineSetup, GetStatusRequest, GetStatusResponse
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub

_TURNS = 80  # Engines that run side by side each play their job in this many slices.
_MAX_NUM_SEQS = 256
_SETTLE_S = 0.02  # This pause lets the other engine's threads stop spinning.
_LOG_LINES = 20


class RunError(Exception):
    """The message's first line names the cause, and the end of vLLM's log follows."""


@dataclass(frozen=True)
class Result:
    tokens: int
    steps: int
    """Steps are summed over requests, so a batch of eight counts eight."""
    seconds: float
    draft_seconds: float
    failures: dict[str, int]
    token_price: float
    """A drafted token costs this fraction of a step. This and the next four fields are from the sidecar's status."""
    estimated_saved_seconds: float
    live_speedup: tuple[float, float, float] = (0, 0, 0)
    """The three values are the speed-up, and the low and high ends of its interval."""
    width: int = 0  # The engine had room for drafts of this many tokens.
    width_reason: str = ""
    first_token_seconds: tuple[float, float] = (0, 0)
    """The two values are the p50 and p95, over the calls, of the time to the first token."""
    turn_seconds: tuple[float, float] = (0, 0)
    """The two values are the p50 and p95, over the calls, of the time to the last token."""

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def new_process() -> ProcessPoolExecutor:
    """Returns one process, which ends with its parent or at SIGTERM, and takes along its sidecar and vLLM's workers."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_set_up_process)


def takes_turns(model: Model) -> bool:
    """Returns whether two engines take short turns, since whole runs on a shared CPU can differ by half.

    Both must fit the memory, and an engine whose cache has no given size would take nearly all of it.
    """
    return not model.gpu and (model.forced or bool(model.arguments.get("kv_cache_memory_bytes")))


class Entrant:
    """An entrant is an engine and its sidecar, in a process of their own. They start at once, in the background."""

    def __init__(self, job: Job) -> None:
        self._cleanup = contextlib.ExitStack()
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="agspec-")))
        self._pool = self._cleanup.enter_context(new_process())
        self._pid = self._pool.submit(os.getpid)
        self._started = self._pool.submit(_start, job, self._folder)
        self._last = self._started

    def wait(self, timeout_s: float | None = None) -> None:
        """Waits until the engine has started. Raises RunError if it fails or takes too long."""
        self._result(self._started, timeout_s)

    def call(self, method: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        """Calls the named method of `_Run` in the engine's process, and returns its result."""
        self._last = self._pool.submit(_call, method, *arguments)
        return self._result(self._last, timeout_s)

    def close(self) -> None:
        # These errors mean that the process has died, and its sidecar with it.
        with contextlib.suppress(RuntimeError, ProcessLookupError):
            if self._last.done():
                self._pool.submit(_close)
            else:
                os.kill(self._pid.result(), signal.SIGTERM)
        self._cleanup.close()

    def _result(self, future: Future[Any], timeout_s: float | None) -> Any:
        try:
            return future.result(timeout_s)
        except Exception as error:
            if not future.done():  # An engine that has timed out must not use the device while others are timed.
                os.killpg(self._pid.result(), signal.SIGKILL)
            logs = (log.read_text(errors="replace").splitlines() for log in self._folder.glob("*.log"))
            ends = [line for lines in logs for line in lines[-_LOG_LINES:]]
            raise RunError("\n".join([" ".join(str(error).split()) or repr(error), *ends])) from error


def run(jobs: Sequence[Job]) -> list[Result]:
    """Returns each job's result. Jobs take turns, to the same points in their text, and idle sidecars are stopped."""
    turns = _TURNS if len(jobs) > 1 else 1
    with contextlib.ExitStack() as stack:
        entrants = [stack.enter_context(contextlib.closing(Entrant(job))) for job in jobs]
        for entrant in entrants:
            entrant.wait()
            entrant.call("warm_up")
        for turn in range(1, turns + 1):
            for entrant in entrants:
                time.sleep(_SETTLE_S)
                entrant.call("advance", jobs[0].tokens * turn // turns)
        return [entrant.call("finish") for entrant in entrants]


class _Run:
    def __init__(self, job: Job, folder: Path) -> None:
        socket = folder / "sidecar.sock"
        for name in [name for name in os.environ if name.startswith("AGSPEC_") and "UNTESTED" not in name]:
            del os.environ[name]  # The user's variables may name a live sidecar's sockets and files.
        os.environ.update(AGSPEC_SOCKET=str(socket), VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1")
        # The governor pauses drafts that do not pay, and the published method has none.
        os.environ["AGSPEC_GOVERNOR"] = "0" if job.method == "paper" else "1"
        self._sidecar = start_sidecar(socket, *job.sidecar_flags) if job.method in POLICIES else None
        if self._sidecar:
            _cleanup.callback(stop, self._sidecar)
            _cleanup.callback(self._sidecar.send_signal, signal.SIGCONT)
        model = job.model
        arguments = model.engine_arguments(job.method)
        if model.forced and has_v2_runner(installed_version()):
            # vLLM wants cache for one sequence of `max_model_len`, and logged replies need a row that long per slot.
            longest = max(call.prompt_len + len(call.output) for each in job.episodes for call in each.calls)
            sizes = {"max_model_len": max(longest + 128, 4096), "max_num_seqs": max(job.concurrency, _MAX_NUM_SEQS)}
            arguments = sizes | arguments
        if model.name in stand_in.MODELS:
            made_up = stand_in.engine_arguments(folder / "model", model.name, on_gpu=bool(model.gpu))
            arguments = made_up | arguments | {"model": made_up["model"]}
        self._engine = Engine(arguments, with_agspec=job.method in POLICIES, forced=model.forced, crowded=model.crowded)
        self._job = job

    def warm_up(self) -> None:
        job = self._job
        if job.model.crowded:  # The engines share the device, so each times its steps only once all have started.
            self._engine.time_steps()
        self._engine.warm_up(sorted({1, job.concurrency}) if job.model.gpu else [1])  # Kernels depend on the batch.
        self._begin(job)

    def play(self, job: Job) -> Result:
        """Plays a whole job on this engine, which first forgets the last job's text, and returns the result."""
        self._engine.forget()
        self._begin(job)
        self.advance(job.tokens)
        return self.finish()

    def _begin(self, job: Job) -> None:
        if job.method.startswith("suffix"):
            self._engine.remember([call.output.tolist() for each in job.history for call in each.calls])
        self._agents = Agents(self._engine, job)
        self._warmed_up = self._status()

    def advance(self, tokens: int) -> None:
        if self._sidecar:
            self._sidecar.send_signal(signal.SIGCONT)
            self._engine.resume()
        self._agents.advance(tokens)
        if self._sidecar:
            self._sidecar.send_signal(signal.SIGSTOP)

    def finish(self) -> Result:
        status = self._status()
        agents = self._agents
        setup = next(iter(status.engine_setups), EngineSetup())
        return Result(
            agents.tokens,
            agents.steps,
            agents.seconds,
            self._engine.draft_seconds,
            dict(agents.failures + self._engine.failures),
            status.token_price,
            status.estimated_saved_seconds - self._warmed_up.estimated_saved_seconds,
            (status.speedup.ratio, status.speedup.low, status.speedup.high),
            setup.width,
            setup.width_reason,
            _percentiles(agents.first_token_seconds),
            _percentiles(agents.turn_seconds),
        )

    def _status(self) -> GetStatusResponse:
        if not self._sidecar:
            return GetStatusResponse()
        self._sidecar.send_signal(signal.SIGCONT)
        with endpoints.connect(Settings().engine_address) as channel:
            return EngineServiceStub(channel).GetStatus(GetStatusRequest(), timeout=10)


def _percentiles(seconds: Sequence[float]) -> tuple[float, float]:
    p50, p95 = numpy.percentile(seconds, [50, 95])
    return float(p50), float(p95)


# These globals are used only inside an engine's process.
_run: _Run
_cleanup = contextlib.ExitStack()


def _set_up_process() -> None:
    def end(*_: object) -> None:
        _close()
        os.killpg(0, signal.SIGKILL)

    os.dup2(2, 1)  # vLLM logs to stdout, which is for our results.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, end)
    end_with_parent()


def _start(job: Job, folder: Path) -> None:
    global _run
    with (folder / "vllm.log").open("w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        _run = _Run(job, folder)
    except Exception as error:  # Some of vLLM's exceptions cannot be sent to another process.
        raise RuntimeError(f"{job.method} did not start: {error}") from error


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_run, method)(*arguments)


def _close() -> None:
    _cleanup.close()
