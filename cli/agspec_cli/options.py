"""Options and inputs that several commands take."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from agspec_cli import settings
from agspec_cli.app import fail
from agspec_core import _native, loaders
from agspec_core.cost import Cost, parse_cost
from agspec_core.records import FileError
from agspec_core.tokenizer import Tokenizer, TokenizerError, load_tokenizer
from agspec_core.trajectory import Recording, tokenize

_FALLBACK_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

messages = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class EngineName(str, Enum):
    sam = "sam"
    suffix = "suffix"

    @property
    def native(self) -> _native.Engine:
        return _native.Engine[self.value]


def _cost(text: str) -> Cost:
    try:
        return parse_cost(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


def _load_config(path: Path | None) -> Path | None:
    if path:
        with reporting_errors():
            settings.load_file(path)
    return path


def setting(name: str, help: str, **more: Any) -> Any:
    return typer.Option(f"--{name}", help=help, envvar=settings.variable(name), **more)


Socket = Annotated[
    Path | None,
    typer.Option(help="The adapters' socket.", envvar="AGSPEC_SOCKET", show_default="/tmp/agspec-UID/sidecar.sock"),
]
EngineSocket = Annotated[
    Path | None,
    typer.Option(help="The engine's socket.", envvar="AGSPEC_ENGINE_SOCKET", show_default="beside --socket"),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(help="A TOML file of settings.", envvar="AGSPEC_CONFIG", is_eager=True, callback=_load_config),
]
EngineOption = Annotated[
    EngineName | None,
    typer.Option(help="For `paper`: suffix automaton or suffix tree.", envvar="AGSPEC_ENGINE", show_default="sam"),
]
CostOption = Annotated[
    Cost | None,
    typer.Option(
        help="What verifying one token costs, as a share of a step: light (0.01), loaded (0.1) or a number.",
        parser=_cost,
        metavar="light|loaded|NUMBER",
        envvar="AGSPEC_COST",
    ),
]
TokenizerOption = Annotated[
    str | None,
    typer.Option(help="A hub model, a folder, a file, or `tekken`.", metavar="NAME_OR_PATH", envvar="AGSPEC_TOKENIZER"),
]


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except (FileError, TokenizerError) as error:
        fail(error)


def refuse_overwrite(output: Path, inputs: Sequence[Path], flag: str = "--output") -> None:
    if output.resolve() in (path.resolve() for path in inputs):
        raise FileError(output, f"is also an input; choose another {flag}")


def report_skip(error: FileError) -> None:
    messages.print(f"skipped {error}", style="yellow")


def progress_bar() -> Progress:
    return Progress(console=messages, transient=True, disable=not messages.is_terminal)


def tokenizer_or_default(name: str | None) -> tuple[str, Tokenizer]:
    if name is None:
        name = "tekken" if importlib.util.find_spec("mistral_common") else _FALLBACK_TOKENIZER
        messages.print(f"Using the tokenizer {name}. Pass --tokenizer to use your model's.")
    return name, load_tokenizer(name)


def recordings(paths: Sequence[Path], tokenizer: Tokenizer) -> list[Recording]:
    return [tokenize(trajectory, tokenizer) for trajectory in loaders.load(paths, report_skip)]
