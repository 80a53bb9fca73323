"""Starts and stops the child processes of `agspec serve` and `agspec bench`."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from agspec_proto.errors import UserError

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0
_SIDECAR_START_S = 120.0  # The sidecar may have a tokenizer to download.


class SidecarStartError(UserError):
    pass


def python_module(name: str) -> list[str]:
    """Returns a command like `python -m`, but without the working folder on the path.

    A project's files there would replace our imports, and Python 3.10 has no -P.
    """
    run = f"runpy.run_module({name!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path); import runpy; {run}"]


def stop_signals() -> list[signal.Signals]:
    """Returns the signals to stop at. They include SIGHUP, from a closing terminal, unless `nohup` ignores SIGHUP."""
    if sys.platform == "win32":
        raise NotImplementedError
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def end_with_parent() -> None:
    """Makes Linux send this process SIGTERM when its parent ends, even if the parent is killed."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def spawn(
    command: Sequence[str], environment: Mapping[str, str] | None = None, log: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Starts a child that gets signals only from this process, and ends even if this process is killed."""
    return subprocess.Popen(
        command,
        env=environment,
        stderr=log,
        start_new_session=True,
        preexec_fn=end_with_parent,
    )


def stop(process: subprocess.Popen[bytes], grace_s: float = 10.0) -> None:
    if sys.platform == "win32":
        raise NotImplementedError
    process.terminate()
    try:
        process.wait(grace_s)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)  # The child leads its own process group, which holds its workers.
        process.wait()


def start_sidecar(
    socket: Path, *flags: str, environment: Mapping[str, str] | None = None, log: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Returns a new sidecar once it listens. The sidecar reports its own errors, to `log` or else on stderr."""
    stale = _identity(socket)
    process = spawn([*python_module("agspec_cli.sidecar"), "run", "--socket", str(socket), *flags], environment, log)
    deadline = time.monotonic() + _SIDECAR_START_S
    # The sidecar binds this socket last, so a new socket file means that the sidecar is ready.
    while _identity(socket) in (None, stale):
        if process.poll() is not None or time.monotonic() > deadline:
            stop(process)
            raise SidecarStartError("the sidecar did not start")
        time.sleep(0.02)
    return process


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
