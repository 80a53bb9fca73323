"""The `agspec-sidecar` command: its subcommands and their flags."""

from enum import Enum
from typing import Annotated

import typer

from agspec_cli import options
from agspec_cli.app import AsJson, new_app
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
def status(
    settings: Settings,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show it anew every second, until Ctrl-C.")] = False,
) -> None:
    """Show the gain, the sessions, the tokens a step by role and corpus, and the memory."""
    from agspec_cli.status import show

    show(settings.engine_address, as_json=as_json, watch=watch)


@app.command()
@options.with_settings(*options.SIDECAR_ADDRESS)
def drafting(settings: Settings, switch: Switch) -> None:
    """Switch drafting off or on for the whole server. It stays so over a restart."""
    from agspec_cli.status import set_drafting

    set_drafting(settings.engine_address, switch is Switch.on)
    typer.echo(f"Drafting is {switch.value}.")


if __name__ == "__main__":
    app()
