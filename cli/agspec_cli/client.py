"""The subcommands of `agspec` that need no compiled code. The wheel for an agent's machine has only these."""

import secrets
from typing import Annotated

import typer

from agspec_cli import options
from agspec_cli.app import AsJson, Verbose, Watch, new_app
from agspec_proto.settings import Settings

ApiKey = Annotated[
    str, typer.Option(help="For --url.", show_default="$AGSPEC_API_KEY, or the key that your agent has for that URL")
]

app = new_app("Speculative decoding for coding agents on stock vLLM.")


@app.command(context_settings={"allow_interspersed_args": False})
@options.with_settings("config", "socket", "tcp", "tls-ca", "token-file", "url", "group", "servers")
def wrap(settings: Settings, command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Run an unmodified agent with its adapter."""
    from agspec_cli.wrap import wrap

    wrap(command, settings)


@app.command()
@options.with_settings(*options.SIDECAR_ADDRESS, url="")
def status(
    settings: Settings, api_key: ApiKey = "", as_json: AsJson = False, watch: Watch = False, verbose: Verbose = False
) -> None:
    """Show whether AgSpec is on, what it gains, any problem, and what would gain more.

    It asks the --url, or else the sidecar on this machine, or else the server in your agent's variables.
    """
    from agspec_cli.server import Server
    from agspec_cli.status.command import show

    is_local = not settings.url and settings.engine_address.exists()
    server = None if is_local else Server.named_by(settings, api_key)
    show(server or settings.engine_address, as_json=as_json, watch=watch, verbose=verbose)


@app.command()
@options.with_settings(*options.SIDECAR_ADDRESS, url="")
def doctor(settings: Settings, api_key: ApiKey = "") -> None:
    """Check a set-up, and name the fix for each problem. The exit code is 1 if there is one.

    The server in --url, or else in your agent's variables, gets 14 tiny requests.
    """
    from agspec_cli.doctor.command import examine
    from agspec_cli.server import Server

    raise typer.Exit(1 if examine(settings, Server.named_by(settings, api_key)) else 0)


@app.command()
@options.with_settings("config", url="")
def verify(
    settings: Settings,
    api_key: ApiKey = "",
    seconds: Annotated[int, typer.Option(min=1, max=3600, help="About how long to go on.")] = 60,
    seed: Annotated[int | None, typer.Option(help="Repeats an earlier run's requests.", show_default="random")] = None,
) -> None:
    """Check, with random requests, that drafts do not change a running server's output.

    The exit code is 0 for a pass, 1 for a failure or an error, and 3 if it cannot tell.
    """
    from agspec_cli.verify import command

    server = settings.model_server(api_key=api_key)
    if server is None:
        raise typer.BadParameter("pass the server's base URL, such as http://127.0.0.1:8000/v1", param_hint="--url")
    raise typer.Exit(command.run(server, secrets.randbelow(1_000_000) if seed is None else seed, seconds))
