"""One run of recorded sessions through a fresh vLLM engine, with one drafting method."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stand_in
from agspec_adapters import Session
from agspec_adapters.vllm.releases import engine_arguments, installed_version
from agspec_cli.processes import start_sidecar, stop
from agspec_core.replay import peer
from agspec_core.trajectory import Recording, TokenizedCall

METHODS = ("plain", "ngram", "suffix", "agspec", "adaptive")
POLICIES = {"agspec": "paper", "adaptive": "adaptive"}
"""The methods that use the sidecar. `agspec` has its default policy."""


@dataclass(frozen=True)
class Job:
    method: str
    concurrency: int
    recordings: Sequence[Recording]
    history: Sequence[Recording]
    """`suffix` gets its responses in its cache, and AgSpec in its global corpus. `ngram` has no place for them."""
    sidecar_flags: Sequence[str] = ()
    wait_indexed: bool = False


@dataclass(frozen=True)
class Result:
    tokens: int
    steps: int
    """Summed over requests: a batch of eight counts eight."""
    seconds: float
    draft_seconds: float
    """For which the engine's loop was held up by the drafter."""
    failures: dict[str, int]

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def run(job: Job) -> Result:
    """Every run gets new processes, so no cache or learned state survives from another."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agspec-")))
        log = folder / "vllm.log"
        log.touch()
        try:
            with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
                return pool.submit(_run_here, job, folder, log).result()
        except Exception:
            print(log.read_text(), file=sys.stderr)
            raise


def _run_here(job: Job, folder: Path, log: Path) -> Result:
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    socket = folder / "sidecar.sock"
    os.environ.update(AGSPEC_SOCKET=str(socket), VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1")
    with contextlib.ExitStack() as stack:
        if job.method in POLICIES:
            stack.callback(stop, start_sidecar(socket, *job.sidecar_flags))
        from vllm import LLM

        llm = LLM(**stand_in.engine_arguments(folder / "model"), **_method_arguments(job.method))
        return _Driver(llm, job).drive()


def _method_arguments(method: str) -> dict[str, Any]:
    if method in POLICIES:
        return engine_arguments(installed_version())
    speculation = {"ngram": {"method": "ngram", "num_speculative_tokens": 5}, "suffix": {"method": "suffix"}}
    return {"speculative_config": speculation.get(method)}


class _Driver:
    """Plays the agents: each makes its next call as soon as its last one ends."""

    def __init__(self, llm: Any, job: Job) -> None:
        self._engine = llm.llm_engine
        self._core = self._engine.engine_core.engine_core
        self._job = job
        self._draft_seconds = 0.0
        self._failures: Counter[str] = Counter()
        self._running: dict[str, tuple[Iterator[tuple[str, list[int]]], list[int], list[int]]] = {}

    def drive(self) -> Result:
        self._warm_up()
        if self._job.method == "suffix":
            peer.remember(self._drafter().suffix_cache, self._job.history)
        self._time_the_drafter()
        waiting = deque(self._agent(number, recording) for number, recording in enumerate(self._job.recordings))
        tokens = steps = 0
        start = time.perf_counter()
        while waiting or self._running:
            while waiting and len(self._running) < self._job.concurrency:
                self._next_call(waiting.popleft())
            for output in self._engine.step():
                agent, expected, written = self._running[output.request_id]
                written += output.outputs[0].token_ids
                steps += 1
                if output.finished:
                    if written != expected:
                        raise RuntimeError(f"{self._job.method} changed the tokens of call {output.request_id}")
                    tokens += len(written)
                    del self._running[output.request_id]
                    self._next_call(agent)
        seconds = time.perf_counter() - start
        if self._job.method in POLICIES:
            self._failures += self._drafter().failures.counts
        return Result(tokens, steps, seconds, self._draft_seconds, dict(self._failures))

    def _next_call(self, agent: Iterator[tuple[str, list[int]]]) -> None:
        if call := next(agent, None):
            self._running[call[0]] = (agent, call[1], [])

    def _agent(self, number: int, recording: Recording) -> Iterator[tuple[str, list[int]]]:
        """Submits one call each time it is advanced, and yields its id and expected tokens."""
        trajectory, session = recording.trajectory, None
        if self._job.method in POLICIES:
            session = Session(edit_format=trajectory.edit_format, tool_call_format=trajectory.tool_call_format)
        for turn, call in enumerate(recording.calls):
            tags = self._tell(session, call) if session else {}
            self._submit(f"{number}.{turn}", call.prompt.tolist(), call.output.tolist(), tags)
            yield f"{number}.{turn}", call.output.tolist()
        if session:
            session.close()
            self._failures.update(session.failures)

    def _tell(self, session: Session, call: TokenizedCall) -> dict[str, str]:
        for file in call.call.files:
            session.open_file(file.path, file.text)
        for item in call.call.inputs:
            if item.is_tool_output:
                session.tool_output(item.text)
        if self._job.wait_indexed and not session.wait_indexed(60):
            raise RuntimeError("the files were not indexed")
        return dict(session.tag(role=call.call.role)["extra_body"]["vllm_xargs"])

    def _submit(self, request_id: str, prompt: list[int], output: list[int], tags: dict[str, str]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            temperature=0,
            max_tokens=len(output),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args={"force": output, **tags},
        )
        self._engine.add_request(request_id, {"prompt_token_ids": prompt}, params)

    def _warm_up(self) -> None:
        """Keeps first-use costs, such as compiling `ngram`, off the clock. Text has no such tokens."""
        pattern = list(range(100, 140))
        self._submit("warm-up", pattern * 2, pattern * 2, {})
        while self._engine.has_unfinished_requests():
            self._engine.step()

    def _drafter(self) -> Any:
        if self._job.method in POLICIES:
            return self._core.scheduler._link
        return self._core.model_executor.driver_worker.model_runner.drafter

    def _time_the_drafter(self) -> None:
        if self._job.method == "plain":
            return
        for name in ["add", "send", "collect"] if self._job.method in POLICIES else ["propose"]:
            setattr(self._drafter(), name, self._timed(getattr(self._drafter(), name)))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self._draft_seconds += time.perf_counter() - start

        return timed
