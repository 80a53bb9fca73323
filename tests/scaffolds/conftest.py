from types import SimpleNamespace

import pytest

from agspec_cli.processes import start_sidecar, stop
from harness.sidecars import Stubs


@pytest.fixture(params=["alive", "dead"])
def sidecar(request, folder):
    """A sidecar process with the default policy. A dead one has left its socket behind."""
    stubs = Stubs(folder / "sockets")
    process = start_sidecar(stubs.socket, "--tokenizer", "tekken")
    if request.param == "dead":
        process.kill()
    yield SimpleNamespace(socket=stubs.socket, stubs=stubs if request.param == "alive" else None)
    stop(process)
