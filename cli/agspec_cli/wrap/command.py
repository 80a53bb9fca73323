"""Runs `wrap`'s command so that the terminal, the signals and the exit code are as if it ran alone."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import NoReturn

from agspec_cli.processes import end_with_parent


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # The terminal may have closed.
        print(f"agspec: {message}", file=sys.stderr, flush=True)


if sys.platform == "win32":

    def run(program: str, command: list[str], environment: Mapping[str, str]) -> int:
        signal.signal(signal.SIGINT, lambda *_: None)  # The console tells the command too.
        return subprocess.call([program, *command[1:]], env=environment)

    def exit_with(code: int) -> NoReturn:
        sys.exit(code - 2**32 if code >= 2**31 else code)

else:
    import resource

    _FROM_KEYS = {signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP}
    _PASSED_ON = {*_FROM_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT}
    _AWAITED = {*_PASSED_ON, signal.SIGCHLD}

    def run(program: str, command: list[str], environment: Mapping[str, str]) -> int:
        """Returns its exit code, or minus its signal. Those that are passed on stay blocked."""
        for number in (signal.SIGCHLD, signal.SIGCONT):
            signal.signal(number, lambda *_: None)  # macOS drops a signal that has no handler.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        prepare = functools.partial(_prepare_child, mask)
        child = subprocess.Popen(command, executable=program, env=environment, close_fds=False, preexec_fn=prepare)
        while True:
            pid, status = os.waitpid(child.pid, os.WNOHANG | os.WUNTRACED)
            if pid and not os.WIFSTOPPED(status):
                child.returncode = os.waitstatus_to_exitcode(status)
                return child.returncode
            if pid and _has_terminal():
                os.kill(os.getpid(), signal.SIGSTOP)  # Its shell is waiting for us.
            if number_for_child := _next_signal(child.pid):
                os.kill(child.pid, number_for_child)

    def exit_with(code: int) -> NoReturn:
        if code < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the command's.
            with contextlib.suppress(OSError):  # SIGKILL has no handler.
                signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
            os.kill(os.getpid(), -code)
        sys.exit(code)

    def _prepare_child(mask: set[int | signal.Signals]) -> None:
        end_with_parent(signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _has_terminal() -> bool:
        return any(map(os.isatty, range(3)))

    def _next_signal(child: int) -> int:
        """Zero if the child has had it too: many agents quit at a second Ctrl-C."""
        if hasattr(signal, "sigwaitinfo"):
            info = signal.sigwaitinfo(_AWAITED)
            number, is_shared = info.si_signo, info.si_pid == child or (not info.si_pid and info.si_code > 0)
            is_shared &= number != signal.SIGHUP  # That of a terminal goes only to its session's leader.
        else:
            number = signal.sigwait(_AWAITED)
            is_shared = number in _FROM_KEYS and _has_terminal()
        return 0 if is_shared or number == signal.SIGCHLD else number
