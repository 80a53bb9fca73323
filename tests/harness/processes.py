"""Sidecars in processes of their own, and an engine's side of the API to drive them with."""

import contextlib
import logging
import os
import subprocess
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from agspec_adapters.engine.connection import Connection
from agspec_adapters.failures import Failures
from agspec_cli.processes import start_sidecar, stop
from agspec_core.offline.replay.score import NO_DRAFT, verify
from agspec_proto import lane
from agspec_proto.v1 import engine_pb2
from harness import BIN, SMOL, free_port
from harness.servers import LOOPBACK
from harness.sidecars import Stubs


def children(pid):
    """The descendants of a process that this test started, with their command lines."""
    found = {}
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found |= {child: Path(f"/proc/{child}/cmdline").read_text(), **children(child)}
    return found


def is_running(pid):
    with contextlib.suppress(OSError):
        return state_of(pid) != "Z"
    return False


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def sidecar_pid(server):
    return next(pid for pid, command in children(server.process.pid).items() if "agspec_cli.sidecar" in command)


def scrape(port):
    return LOOPBACK.open(f"http://127.0.0.1:{port}/metrics", timeout=10).read().decode()


def accepted_from_files(port):
    """Counts the accepted tokens of drafts from files, and from text that was respelled, as a JSON tool call needs."""
    accepted = {key: count for key, count in samples(scrape(port)).items() if key[0] == "agspec_accepted_tokens_total"}
    return sum(count for key, count in accepted.items() if "workspace" in key or "respelled" in key)


def samples(text):
    """By name, with the sorted values of its labels if it has any."""
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(each.name, *sorted(each.labels.values())) if each.labels else each.name: each.value for each in found}


class Sidecar(Stubs):
    def connect(self):
        registration = engine_pb2.RegisterEngineRequest(lane_version=lane.VERSION)
        self.connection = Connection(self.engine_socket, registration, Failures(logging.getLogger()))

    def decode(self, tags, prompt, output, request_id=0, limit=64):
        """One request that writes `output`. Returns its drafts."""
        self.connection.start_request(request_id, tags, prompt)
        position, last, drafts = 0, NO_DRAFT, []
        while position < len(output):
            end = position + last.accepted + 1
            columns = [request_id], [position], [end - position], [last.drafted], [limit], [int(end == len(output))]
            self.connection.transport.send(lane.Step(1, *columns, list(output[position:end])))
            drafts.append(self.connection.transport.receive(30).tokens)
            position, last = end, verify(drafts[-1], output, end)
        return drafts


@contextlib.contextmanager
def running(folder, *flags, log=None, tokenizer=SMOL):
    folder.mkdir(exist_ok=True)
    sidecar = Sidecar(folder)
    sidecar.metrics_port, sidecar.log = free_port(), log or folder / "log"
    with sidecar.log.open("wb") as file:
        own_flags = ["--tokenizer", tokenizer, "--metrics", f"127.0.0.1:{sidecar.metrics_port}"]
        sidecar.process = start_sidecar(sidecar.socket, *own_flags, *map(str, flags), log=file)
    try:
        sidecar.connect()
        yield sidecar
        sidecar.connection.close()
    finally:
        stop(sidecar.process)


def command(*arguments, **variables):
    return subprocess.run(
        [BIN / "agspec-sidecar", *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )
