"""Sets up `agspec` and `agspec-sidecar`. They import a subcommand only to run it, so that `--help` is quick."""

from importlib.util import find_spec
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from agspec_proto.errors import UserError
from agspec_proto.settings import Settings

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Watch = Annotated[bool, typer.Option("--watch", help="Show it anew every second, until Ctrl-C.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Add every count, and the latest sessions.")]
_SERVER_COMMANDS = ("serve", "replay", "bench", "profile", "corpus")


class _ReportingErrors(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            from agspec_cli.terminal import printable

            typer.echo(printable(f"error: {error}"), err=True)
            raise typer.Exit(1) from error

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in _SERVER_COMMANDS and not find_spec("agspec_core"):
            raise UserError(f"this is the client's wheel, and `{args[0]}` needs the whole of AgSpec, on Linux")
        return super().resolve_command(ctx, args)


def new_app(summary: str) -> typer.Typer:
    app = typer.Typer(
        cls=_ReportingErrors,
        help=summary,
        no_args_is_help=True,
        context_settings={"max_content_width": 120},
        add_completion=False,
        pretty_exceptions_enable=False,  # Pretty tracebacks can print local variables, which hold sessions' text.
        rich_markup_mode=None,  # Rich markup would more than double the time of `--help`.
    )

    @app.callback()
    def options(
        version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_version)] = False,
    ) -> None:
        for message in Settings.misspelt_variables():
            typer.echo(f"warning: {message}", err=True)

    return app


def _version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        typer.echo(importlib.metadata.version("agspec"))
        raise typer.Exit
