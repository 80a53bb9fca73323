"""The vLLM of `agspec serve`. If it dies in our code as it starts, it is started again one step down."""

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
from agspec_proto.v1.engine_pb2 import EngineSetup, RegisterEngineRequest


class VllmProcess:
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], settings: Settings) -> None:
        self._command = [*python_module("agspec_adapters.vllm.serve"), *arguments]
        self._engine_address = settings.engine_address
        self._cleanup = contextlib.ExitStack()
        self._notes = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="agspec-")))
        self._environment = {**environment, STARTING_VARIABLE: str(self._notes)}
        self._steps_left = list(STEPS_DOWN[STEPS_DOWN.index(settings.step_down) + 1 if settings.step_down else 0 :])
        self._step, self._is_stopping = settings.step_down, False
        self._start("the setting `step-down`" if self._step else "")

    @property
    def exit_code(self) -> int:
        code = self._process.returncode
        return code if code >= 0 else 128 - code

    def send_signal(self, number: int) -> None:
        self._is_stopping = True
        self._process.send_signal(number)

    def still_runs(self, wait_s: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_s)
        if self._process.returncode and not self._is_stopping and self._steps_left and (cause := self._cause()):
            if SINGLE_STATE in cause:
                self._environment[variable("single-state")], flag = "0", "--agspec-no-single-state"
            else:
                if UNCHECKED in cause:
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
        if self._step == STEPS_DOWN[-1]:  # This vLLM runs no plugin, which could tell the sidecar so.
            setup = EngineSetup(stepped_down=f"no retrieval, because of {cause}")
            stand_in = Connector(self._engine_address, RegisterEngineRequest(setup=setup), Failures(logging.root))
            self._cleanup.callback(stand_in.close)

    def _cause(self) -> str:
        """Empty if no worker was in our part of its start-up."""
        if notes := list(self._notes.iterdir()):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # Other ranks may be stuck, and hold their devices.
        causes = [note.read_text(encoding="utf-8") for note in sorted(notes, key=lambda note: note.stat().st_mtime)]
        for note in notes:
            note.unlink()
        return causes[-1] if causes else ""  # A rank that raised has written last.
