"""The `agspec-sidecar` command: its subcommands and their flags."""

from enum import Enum

import typer

from agspec_cli import options
from agspec_cli.app import AsJson, Verbose, Watch, new_app
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import Reader

app = new_app("Operate the AgSpec sidecar.")


class Switch(str, Enum):
    on = "on"
    off = "off"


@app.command()
@options.with_settings(*(setting.name for setting in Settings.declared(Reader.SIDECAR)))
def run(settings: Settings) -> None:
    """Index sessions and serve drafts, until SIGINT, SIGTERM or SIGHUP."""
    from agspec_cli import daemon

    daemon.run(settings)


@app.command()
@options.with_settings(*options.SIDECAR_ADDRESS)
def status(settings: Settings, as_json: AsJson = False, watch: Watch = False, verbose: Verbose = False) -> None:
    """Show whether AgSpec is on, what it gains, and any problem."""
    from agspec_cli.status.command import show

    show(settings.engine_address, as_json=as_json, watch=watch, verbose=verbose)


@app.command()
@options.with_settings(*options.SIDECAR_ADDRESS)
def drafting(settings: Settings, switch: Switch) -> None:
    """Switch drafting off or on for the whole server. It stays so over a restart."""
    from agspec_cli.status.command import set_drafting

    set_drafting(settings.engine_address, switch is Switch.on)
    typer.echo(f"Drafting is {switch.value}.")


if __name__ == "__main__":
    app()
