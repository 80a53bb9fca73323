"""Runs vLLM for `agspec serve`. If vLLM dies in our code as it starts, it is started again with less of AgSpec."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from agspec_adapters.engine.connector import Connector
from agspec_adapters.failures import Failures
from agspec_adapters.vllm.crash_notes import SINGLE_STATE, STARTING_VARIABLE, STEP_DOWN_VARIABLE, UNCHECKED
from agspec_cli.processes import python_module, spawn, stop
from agspec_proto.settings import STEPS_DOWN, Settings
from agspec_proto.settings.sources import variable
from agspec_proto.setups import NO_RETRIEVAL
from agspec_proto.v1.engine_pb2 import EngineSetup, RegisterEngineRequest


class VllmProcess:
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], settings: Settings) -> None:
        self._command = [*python_module("agspec_adapters.vllm.serve"), *arguments]
        self._engine_address = settings.engine_address
        self._cleanup = contextlib.ExitStack()
        # A starting worker notes in this folder what it is doing, so a note that is left names a crash's cause.
        self._notes = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="agspec-")))
        self._environment = {**environment, STARTING_VARIABLE: str(self._notes)}
        # Each step down gives up more: first some CUDA graphs, then long drafts, and then all of AgSpec's drafts.
        next_step = STEPS_DOWN.index(settings.step_down) + 1 if settings.step_down else 0
        self._steps_left = list(STEPS_DOWN[next_step:])
        self._step = settings.step_down
        self._is_stopping = False
        self._start("the setting `step-down`" if self._step else "")

    @property
    def exit_code(self) -> int:
        code = self._process.returncode
        return code if code >= 0 else 128 - code

    def send_signal(self, number: int) -> None:
        self._is_stopping = True
        self._process.send_signal(number)

    def still_runs(self, wait_s: float) -> bool:
        """Waits up to `wait_s`, restarts vLLM if it has died in our start-up code, and returns whether it runs."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_s)
        may_restart = self._process.returncode and not self._is_stopping and self._steps_left
        cause = self._cause() if may_restart else ""
        if cause:
            if SINGLE_STATE in cause:  # vLLM goes back to its own GDN state for each drafted token.
                self._environment[variable("single-state")] = "0"
                flag = "--agspec-no-single-state"
            else:
                if UNCHECKED in cause:  # No check has covered drafts in these layers, so only the last step will do.
                    del self._steps_left[:-1]
                self._step = self._steps_left.pop(0)
                flag = f"--agspec-step-down {self._step}"
            print(f"agspec: vLLM ended with {cause}; starting it with {flag}", file=sys.stderr)
            self._start(cause)
        return self._process.returncode is None

    def close(self) -> None:
        stop(self._process)
        self._cleanup.close()

    def _start(self, cause: str) -> None:
        lower = {STEP_DOWN_VARIABLE: cause} | ({variable("step-down"): self._step} if self._step else {})
        self._process = spawn(self._command, self._environment | lower)
        if self._is_stopping:  # The signal came between the two processes.
            self._process.terminate()
        if self._step == STEPS_DOWN[-1]:  # At the last step vLLM runs no plugin, so this process tells the sidecar.
            setup = EngineSetup(stepped_down=f"{NO_RETRIEVAL}, because of {cause}")
            stand_in = Connector(self._engine_address, RegisterEngineRequest(setup=setup), Failures(logging.root))
            self._cleanup.callback(stand_in.close)

    def _cause(self) -> str:
        """Returns the crash's cause from the workers' notes, or an empty string if none was in our start-up code."""
        if notes := list(self._notes.iterdir()):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # Other ranks may be stuck, and hold their devices.
        causes = [note.read_text(encoding="utf-8") for note in sorted(notes, key=lambda note: note.stat().st_mtime)]
        for note in notes:
            note.unlink()
        return causes[-1] if causes else ""  # A rank that raised has written last.
