"""The inputs of the offline commands: logs and a tokenizer."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from rich.progress import Progress

from agspec_cli.terminal import Terminal
from agspec_core.offline import logs
from agspec_core.offline.trajectory import Episode, tokenize
from agspec_core.text.tokenizer import Tokenizer, load_tokenizer
from agspec_proto.files.text import FileError

_FALLBACK_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

messages = Terminal(stderr=True, soft_wrap=True)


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


def episodes(paths: Sequence[Path], tokenizer: Tokenizer) -> list[Episode]:
    return [tokenize(trajectory, tokenizer) for trajectory in logs.load(paths, report_skip)] if paths else []
