"""The `agspec` command. It adds the server's and the offline subcommands to those of `agspec_cli.client`."""

from pathlib import Path
from typing import Annotated

import typer

from agspec_cli import options
from agspec_cli.app import AsJson
from agspec_cli.bench.methods import METHODS
from agspec_cli.bench.stand_in import MODELS
from agspec_cli.client import app
from agspec_core.offline.replay.labels import LABELS
from agspec_proto.settings import Settings

__all__ = ["app"]

Html = Annotated[Path | None, typer.Option(help="Also write a report page.", metavar="FILE")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]

_DEFAULT_TOKENIZER = "the model's, if it is on this machine"

corpus_app = typer.Typer(help="Build and inspect the global corpus.", no_args_is_help=True)
app.add_typer(corpus_app, name="corpus")


@app.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
def serve(
    context: typer.Context,
    vllm_arguments: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL [VLLM FLAGS]...", help="Passed on to `vllm serve`.")
    ] = None,
    socket: Annotated[str | None, typer.Option(help="Short for --agspec-socket.", metavar="PATH")] = None,
    share: Annotated[bool | None, typer.Option(help="Short for --agspec-share.", show_default=False)] = None,
) -> None:
    """Run the sidecar and vLLM together. Any setting can be given as --agspec-NAME VALUE.

    For vLLM's own help, pass -h, --help=all, or --help=WORD for a group or a flag.
    """
    flags, arguments = options.take_serve_flags(vllm_arguments or [])
    if not arguments or "--help" in arguments:
        typer.echo(context.get_help(), err=not arguments)
        raise typer.Exit(0 if arguments else 2)
    from agspec_cli.serve import supervisor

    short = {"socket": socket, "share": options.as_text(share)}
    raise typer.Exit(supervisor.serve(arguments, Settings(flags | {key: text for key, text in short.items() if text})))


@app.command()
@options.with_settings("index", "share", "share-memory", "cap", tokenizer=_DEFAULT_TOKENIZER, cost="loaded")
def replay(
    settings: Settings,
    logs: Annotated[list[Path], typer.Argument(metavar="LOGS...", help="Agent logs to measure on: files or folders.")],
    history: Annotated[
        list[Path] | None, typer.Option(help="Other logs, for the global corpus and the caps. May be repeated.")
    ] = None,
    policy: Annotated[str | None, typer.Option(help=f"{', '.join(LABELS)}.", show_default="adaptive")] = None,
    drafter: Annotated[
        str | None,
        typer.Option(
            help='What would AgSpec add to your model drafter? Give the "Per-position acceptance rate" in vLLM\'s log.',
            metavar="RATE,RATE,...",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="The one that you will serve. A hybrid gets shorter drafts.", show_default="the logs'"),
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Add the gain by batch size, role and source, and other methods.")
    ] = False,
    as_json: AsJson = False,
    html: Html = None,
) -> None:
    """Estimate, without a GPU, how much faster logged sessions would decode."""
    from agspec_cli.replay import compare

    compare.run(settings, logs, history or [], policy, drafter, model, html, as_json=as_json, details=details)


@app.command(context_settings={"ignore_unknown_options": True})
def bench(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL LOGS... [VLLM FLAGS]...",
            help=f"Your model, or one with random weights ({', '.join(MODELS)}), agents' logs, and the flags "
            "that you give `vllm serve`. A --speculative-config among them is raced as `drafter`.",
        ),
    ],
    sessions: Annotated[str, typer.Option(help="The loads: how many sessions run at once.", metavar="N,N,...")] = "1,8",
    methods: Annotated[
        str | None, typer.Option(help=f"Some of {','.join(METHODS)}.", show_default="plain, suffix and your drafter")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Two or more give intervals.")] = 3,
    tokens: Annotated[int | None, typer.Option(min=1, help="Most output tokens for each session at once.")] = None,
    history: Annotated[
        list[Path] | None, typer.Option(help="Other logs, which AgSpec and suffix both get. May be repeated.")
    ] = None,
    share: Annotated[bool, typer.Option(help="Run AgSpec with --share.")] = False,
    temperature: Annotated[float, typer.Option(min=0, help="What your agents sample at.")] = 0,
    as_json: AsJson = False,
    html: Html = None,
) -> None:
    """Race plain vLLM, its drafters and AgSpec on your model, hardware and logs, and recommend one."""
    from agspec_cli.bench import command

    command.run(
        arguments, sessions, methods, repeats, tokens, history or [], temperature, html, share=share, as_json=as_json
    )


@app.command()
@options.with_settings("index", tokenizer=_DEFAULT_TOKENIZER, cost="loaded")
def profile(
    settings: Settings,
    logs: Annotated[list[Path], typer.Argument(help="Agent logs: files or folders.")],
    output: Output = Path("agspec-profile.json"),
) -> None:
    """Find the longest draft that pays, for each model and role."""
    from agspec_cli.replay.profile import measure

    measure(settings, logs, output)


@corpus_app.command()
@options.with_settings(tokenizer="")
def build(
    settings: Settings,
    inputs: Annotated[list[Path], typer.Argument(help="Agent logs, text files and source folders.")],
    output: Output = Path("agspec.corpus"),
) -> None:
    """Index text that every session may draft from."""
    from agspec_cli.replay import corpus

    if not settings.tokenizer:
        raise typer.BadParameter("pass the served model's tokenizer", param_hint="--tokenizer")
    corpus.build(inputs, settings.tokenizer, output)


@corpus_app.command()
def info(
    path: Annotated[Path, typer.Argument(help="A file from `agspec corpus build`.")], as_json: AsJson = False
) -> None:
    """Describe a corpus, and check that it is whole."""
    from agspec_cli.replay import corpus

    corpus.describe(path, as_json=as_json)


if __name__ == "__main__":
    app()
