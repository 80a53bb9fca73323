"""`agspec status`, and the `status` and `drafting` of `agspec-sidecar`."""

import contextlib
import json
import time
from pathlib import Path

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from agspec_cli.server import Server
from agspec_cli.status import details, source
from agspec_cli.status.summary import summary
from agspec_cli.terminal import Terminal
from agspec_proto.errors import UserError
from agspec_proto.v1 import engine_pb2 as pb

_WATCH_PERIOD_S = 1.0


def show(place: Path | Server, *, as_json: bool, watch: bool, verbose: bool) -> None:
    console = Terminal(soft_wrap=True)

    def view() -> str | Group:
        try:
            status = _read(place)
        except UserError as error:
            if not watch:
                raise
            return json.dumps({"error": str(error)}) if as_json else f"error: {error}"
        if as_json:
            return json.dumps(details.as_json(status))
        return Group(Text("\n".join(summary(status))), *(details.details(status) if verbose else ()))

    in_place = watch and console.is_terminal and not as_json
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(console=console) if in_place else contextlib.nullcontext() as live,
    ):
        while True:
            if as_json:
                typer.echo(view())
            elif live:
                live.update(view())
            else:
                console.print(view())
            if not watch:
                return
            time.sleep(_WATCH_PERIOD_S)


def set_drafting(engine_socket: Path, drafting: bool) -> None:
    try:
        source.call_sidecar(engine_socket, "SetDrafting", pb.SetDraftingRequest(drafting=drafting))
    except OSError:
        raise _no_sidecar(engine_socket) from None


def _read(place: Path | Server) -> pb.GetStatusResponse:
    try:
        if isinstance(place, Path):
            return source.from_socket(place)
        place.model()  # This call fails with a clearer message if the URL is not a vLLM server.
        return source.from_json(place.status())
    except (OSError, ValueError) as error:
        raise _no_sidecar(place) if isinstance(place, Path) else UserError(f"{place.address}: {error}") from None


def _no_sidecar(engine_socket: Path) -> UserError:
    return UserError(
        f"no sidecar answers at {engine_socket}; start one with `agspec serve` or `agspec-sidecar run`, "
        "or ask a server elsewhere with `agspec status --url`"
    )
