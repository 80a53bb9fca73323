"""`agspec serve`: vLLM with the right flags, beside a sidecar that is kept alive."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from agspec_adapters.vllm import cpu_build
from agspec_adapters.vllm.versions import check_version, installed_version
from agspec_cli.processes import SidecarStartError, python_module, start_sidecar, stop, stop_signals
from agspec_cli.serve import checks
from agspec_cli.serve.vllm_process import VllmProcess
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import Reader

_WATCH_PERIOD_S = 0.25
_MAX_RESTART_WAIT_S = 30.0


def serve(arguments: Sequence[str], settings: Settings) -> int:
    """Runs until vLLM ends, and returns its exit code."""
    version = installed_version()
    if any(each == "-h" or each.startswith("--help=") for each in arguments):
        with cpu_build.command_environment(version, os.environ) as environment:
            return subprocess.call([*python_module("agspec_adapters.vllm.serve"), *arguments], env=environment)
    settings.check(Reader.SIDECAR | Reader.PLUGIN)
    check_version(version, settings)
    checks.check(arguments)
    socket = settings.socket.absolute()
    variables = settings.child_environment() | {"AGSPEC_SOCKET": str(socket)}
    with contextlib.ExitStack() as stack:
        environment = stack.enter_context(cpu_build.command_environment(version, variables))
        sidecar = start_sidecar(socket, environment=variables)
        stack.callback(lambda: stop(sidecar))
        vllm = stack.enter_context(contextlib.closing(VllmProcess(arguments, environment, settings)))
        # vLLM drains by its own rules, with drafts to the end. The sidecar stops after it.
        for number in stop_signals():
            signal.signal(
                number, lambda number, _: vllm.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)
            )

        wait_s = _WATCH_PERIOD_S
        while vllm.still_runs(wait_s):
            if sidecar.poll() is not None:
                print(f"agspec: the sidecar ended with {sidecar.returncode}; restarting it", file=sys.stderr)
                try:
                    sidecar = start_sidecar(socket, environment=variables)
                    wait_s = _WATCH_PERIOD_S
                except SidecarStartError:
                    wait_s = min(2 * wait_s, _MAX_RESTART_WAIT_S)
    return vllm.exit_code
