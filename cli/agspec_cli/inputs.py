"""The inputs of the offline commands: logs and a tokenizer."""

import importlib.util
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.progress import Progress

from agspec_cli.terminal import Terminal
from agspec_core.offline import logs
from agspec_core.offline.spelling import Speller
from agspec_core.offline.trajectory import Episode, tokenize
from agspec_core.text.tokenizer import Tokenizer, load_tokenizer
from agspec_proto.files.text import FileError

_FALLBACK_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_KINDS, _MAX_KIND_CHARS = 10, 60

messages = Terminal(stderr=True, soft_wrap=True)


def refuse_overwrite(output: Path, inputs: Sequence[Path], flag: str = "--output") -> None:
    if output.resolve() in (path.resolve() for path in inputs):
        raise FileError(output, f"is also an input; choose another {flag}")


def report_skip(error: FileError) -> None:
    messages.print(f"skipped {error}", style="yellow")


def warn(text: str) -> None:
    messages.print(f"warning: {text}", style="yellow")


def progress_bar() -> Progress:
    return Progress(console=messages, transient=True, disable=not messages.is_terminal)


def tokenizer_or_default(name: str | None) -> tuple[str, Tokenizer]:
    if name is None:
        name = "tekken" if importlib.util.find_spec("mistral_common") else _FALLBACK_TOKENIZER
        messages.print(f"Using the tokenizer {name}. Pass --tokenizer to use your model's.")
    return name, load_tokenizer(name)


def episodes(paths: Sequence[Path], tokenizer: Tokenizer, speller: Speller | None = None) -> list[Episode]:
    trajectories = logs.load(paths, report_skip) if paths else []
    found = [tokenize(speller.respell(each) if speller else each, tokenizer) for each in trajectories]
    if kinds := unread(found):
        first = next(each.id for each in trajectories if each.unread)
        warn(f"{unread_note(kinds)} The first is in {first}.")
    return found


def unread(episodes: Sequence[Episode]) -> Counter[str]:
    """How many parts of each kind were not understood."""
    return Counter(kind[:_MAX_KIND_CHARS] for each in episodes for kind in each.trajectory.unread)


def unread_note(kinds: Counter[str]) -> str:
    named = [f"{count:,} of kind {kind!a}" for kind, count in kinds.most_common(_MAX_KINDS)]
    listed = ", ".join(named + ["and others"] * (len(kinds) > _MAX_KINDS))
    return f"Some parts of the logs were not understood, so the figures may be off: {listed}."
