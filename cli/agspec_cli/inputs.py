"""The inputs of the offline commands: logs and a tokenizer."""

import contextlib
import importlib.util
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.progress import Progress

from agspec_cli.terminal import Terminal
from agspec_core.offline import logs
from agspec_core.offline.spelling import Speller
from agspec_core.offline.trajectory import Episode, Trajectory, tokenize
from agspec_core.text.tokenizer import Tokenizer, TokenizerError, is_on_this_machine, load_tokenizer
from agspec_proto.files.text import FileError

_FALLBACK_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_KINDS = 10
_MAX_KIND_CHARS = 60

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


def read_logs(paths: Sequence[Path]) -> list[Trajectory]:
    """Returns the logged sessions, and prints every file and line that is left out."""
    others: list[str] = []

    def on_skip(error: FileError) -> None:
        if isinstance(error, logs.OtherFileError):
            others.append(str(error.path))
        else:
            report_skip(error)

    try:
        return logs.load(paths, on_skip) if paths else []
    finally:
        if others:
            messages.print(f"skipped what is not a log: {', '.join(others)}", style="yellow")


def tokenizer_for(given: str | None, model: str | None, trajectories: Sequence[Trajectory]) -> tuple[str, Tokenizer]:
    """Returns a tokenizer's name and the tokenizer. Only the user's names are looked up on the hub, never a log's."""
    if given:
        return given, load_tokenizer(given)
    if model:
        with contextlib.suppress(TokenizerError):
            return model, load_tokenizer(model)
    for logged, _ in Counter(each.model for each in trajectories if each.model).most_common():
        if is_on_this_machine(logged):
            return logged, load_tokenizer(logged)
    name = "tekken" if importlib.util.find_spec("mistral_common") else _FALLBACK_TOKENIZER
    messages.print(f"The model's tokenizer is not on this machine, so {name} stands in. Pass --tokenizer to fetch it.")
    return name, load_tokenizer(name)


def episodes(trajectories: Sequence[Trajectory], tokenizer: Tokenizer, speller: Speller | None = None) -> list[Episode]:
    """Returns the logged sessions as tokens. A `speller` first rewrites their tool calls in the model's format."""
    found = [tokenize(speller.respell(each) if speller else each, tokenizer) for each in trajectories]
    if kinds := unread(found):
        first = next(each.id for each in trajectories if each.unread)
        warn(f"{unread_note(kinds)} The first is in {first}.")
    return found


def unread(episodes: Sequence[Episode]) -> Counter[str]:
    """Returns how many message parts of each kind were not understood."""
    return Counter(kind[:_MAX_KIND_CHARS] for each in episodes for kind in each.trajectory.unread)


def unread_note(kinds: Counter[str]) -> str:
    named = [f"{count:,} of kind {kind!a}" for kind, count in kinds.most_common(_MAX_KINDS)]
    if len(kinds) > _MAX_KINDS:
        named.append("and others")
    listed = ", ".join(named)
    return f"Some parts of the logs were not understood, so the figures may be off: {listed}."
