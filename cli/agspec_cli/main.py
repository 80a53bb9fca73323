"""The `agspec` command."""

from typing import Annotated

import typer

from agspec_adapters.vllm.settings import UnsupportedSetupError
from agspec_cli import corpus, doctor, options, profile, replay, serving, wrap
from agspec_cli.app import fail, new_app
from agspec_cli.bench.command import bench
from agspec_cli.processes import SidecarStartError
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import SettingError

app = new_app("Speculative decoding for coding agents on stock vLLM.")


@app.command(context_settings={"ignore_unknown_options": True})
def serve(
    vllm_arguments: Annotated[
        list[str], typer.Argument(metavar="MODEL [VLLM FLAGS]...", help="Passed on to `vllm serve`.")
    ],
    socket: Annotated[str | None, typer.Option(help="Short for --agspec-socket.", metavar="PATH")] = None,
    share: Annotated[bool, typer.Option("--share", help="Short for --agspec-share.")] = False,
) -> None:
    """Run the sidecar and vLLM together. Any setting can be given as --agspec-NAME VALUE."""
    try:
        flags, arguments = options.take_serve_flags(vllm_arguments)
        short = {"socket": socket, "share": "1" if share else None}
        raise typer.Exit(
            serving.serve(arguments, Settings(flags | {name: text for name, text in short.items() if text}))
        )
    except (SettingError, UnsupportedSetupError, SidecarStartError) as error:
        fail(error)


app.command(context_settings={"allow_interspersed_args": False})(wrap.wrap)
app.command()(doctor.doctor)
app.command()(replay.replay)
app.command(context_settings={"ignore_unknown_options": True})(bench)
app.command()(profile.profile)
app.add_typer(corpus.app, name="corpus")

if __name__ == "__main__":
    app()
