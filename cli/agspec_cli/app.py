"""What the two commands share."""

import importlib.metadata
from typing import Annotated, NoReturn

import typer

from agspec_cli.terminal import printable
from agspec_proto.settings import Settings


def new_app(summary: str) -> typer.Typer:
    # Typer's own tracebacks can print local variables, which hold sessions' text.
    app = typer.Typer(help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def options(
        version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_version)] = False,
    ) -> None:
        for message in Settings.misspelt_variables():
            typer.echo(f"warning: {message}", err=True)

    return app


def fail(cause: object) -> NoReturn:
    typer.echo(printable(f"error: {cause}"), err=True)
    raise typer.Exit(1)


def _version(asked: bool) -> None:
    if asked:
        typer.echo(importlib.metadata.version("agspec"))
        raise typer.Exit
