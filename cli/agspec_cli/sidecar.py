"""The `agspec-sidecar` command."""

import json
import signal
import threading
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated

import grpc
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agspec_cli import options
from agspec_cli.app import fail, new_app
from agspec_core import _native, adaptive
from agspec_core.corpora import Corpus
from agspec_core.cost import LOADED
from agspec_core.global_corpus import CorpusFile
from agspec_core.paper import settings_for
from agspec_core.profile import Profile
from agspec_core.records import FileError
from agspec_core.tokenizer import TokenizerError, load_tokenizer
from agspec_proto import endpoints
from agspec_proto.v1 import engine_pb2
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub
from agspec_sidecar import daemon, logs
from agspec_sidecar.sockets import AddressError

app = new_app("Operate the AgSpec sidecar.")

Socket = Annotated[
    Path | None,
    typer.Option(help="The adapters' socket.", envvar="AGSPEC_SOCKET", show_default="/tmp/agspec-UID/sidecar.sock"),
]
EngineSocket = Annotated[
    Path | None,
    typer.Option(help="The engine's socket.", envvar="AGSPEC_ENGINE_SOCKET", show_default="beside --socket"),
]


class PolicyName(str, Enum):
    paper = "paper"
    adaptive = "adaptive"


@app.command()
def run(
    socket: Socket = None,
    engine_socket: EngineSocket = None,
    tcp: Annotated[
        str | None, typer.Option(help="Also serve adapters on a loopback HOST:PORT.", envvar="AGSPEC_TCP")
    ] = None,
    tokenizer: options.TokenizerOption = None,
    policy: Annotated[
        PolicyName | None,
        typer.Option(
            help="How to draft.", envvar="AGSPEC_POLICY", show_default="adaptive, or paper with --engine or --profile"
        ),
    ] = None,
    engine: options.EngineOption = None,
    corpus: Annotated[Path | None, typer.Option(help="From `agspec corpus build`.", envvar="AGSPEC_CORPUS")] = None,
    profile: Annotated[Path | None, typer.Option(help="From `agspec profile`.", envvar="AGSPEC_PROFILE")] = None,
    cost: options.CostOption = None,
    cap: Annotated[int | None, typer.Option(help="The longest draft.", envvar="AGSPEC_CAP", min=1, max=128)] = None,
    state: Annotated[
        Path | None, typer.Option(help="Keeps what was learned.", envvar="AGSPEC_STATE", show_default="beside --socket")
    ] = None,
) -> None:
    """Index sessions and serve drafts, until SIGINT or SIGTERM."""
    logs.configure()
    stop = threading.Event()
    try:
        caps = Profile.read(profile) if profile else None
        frozen = CorpusFile(corpus) if corpus else None
        chosen: _native.Policy
        if policy is PolicyName.paper or (policy is None and (caps or engine)):
            paper = settings_for(cost or (caps.cost if caps else LOADED), profiled=caps is not None)
            chosen = replace(paper, cap=cap or paper.cap).policy(frozen.index if frozen else None)
            index = (engine or options.EngineName.sam).native
        elif caps or engine is options.EngineName.suffix:
            fail("--profile and --engine are for --policy paper; `adaptive` has its own lengths and index")
        else:
            chosen, index = adaptive.policy(cost, frozen.index if frozen else None, cap), adaptive.ENGINE
        config = daemon.Config(
            socket=socket or endpoints.adapter_socket(),
            engine_socket=engine_socket or endpoints.engine_socket(socket),
            tcp=tcp,
            tokenizer=load_tokenizer(tokenizer) if tokenizer else None,
            engine=index,
            corpus=frozen,
            profile=caps,
            policy=chosen,
            state=state,
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        daemon.run(config, stop)
    except (AddressError, FileError, TokenizerError) as error:
        fail(error)


@app.command()
def status(
    socket: Socket = None,
    engine_socket: EngineSocket = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the sessions, and the drafts accepted by role and corpus."""
    path = engine_socket or endpoints.engine_socket(socket)
    try:
        with endpoints.connect(path) as channel:
            reply = EngineServiceStub(channel).GetStatus(engine_pb2.GetStatusRequest(), timeout=5)
    except (OSError, grpc.RpcError):
        fail(f"no sidecar answers at {path}; start one with `agspec serve` or `agspec-sidecar run`")

    totals = {field.name: getattr(reply, field.name) for field in reply.DESCRIPTOR.fields if field.name != "tallies"}
    tallies = [
        {
            "role": tally.role,
            "corpus": Corpus(tally.corpus).name.lower(),
            "steps": tally.steps,
            "drafted_tokens": tally.drafted_tokens,
            "accepted_tokens": tally.accepted_tokens,
        }
        for tally in reply.tallies
    ]
    if as_json:
        typer.echo(json.dumps(totals | {"tallies": tallies}))
        return
    for name, value in totals.items():
        typer.echo(f"{name.replace('_', ' ')}: {value}")
    table = Table("role", "corpus", "steps", "drafted", "accepted")
    for row in tallies:
        table.add_row(*(Text(str(value)) for value in row.values()))
    Console().print(table)


if __name__ == "__main__":
    app()
