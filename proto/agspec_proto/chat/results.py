"""Finds the tool results in a conversation, each with what its call says about it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from agspec_proto.chat.turns import Call, Turn, decoded, text_of

_READING_TOOL = re.compile(r"read|view|open", re.IGNORECASE)
_PATH_KEYS = ("file_path", "filePath", "path", "absolute_path", "target_file", "file")
_FENCED_COMMAND = re.compile(r"^```(?:bash|sh|mswea_bash_command)[ \t]*\n(.{1,1000}?)\n```", re.DOTALL | re.MULTILINE)
_PREAMBLE = re.compile(
    r"(?:(?:Chunk ID|Exit code|Wall time|Process|Original token|Total output).*\n){1,9}Output:\n|OBSERVATION:\n"
)
_EXIT_CODE = re.compile(r"(?:Exit code:|exited with code|<returncode>) ?(-?\d)")
_ATTACHMENT = re.compile(r"^ {0,3}```|<\w{0,20}(?:file|path|attach|document)", re.MULTILINE)
_NUMBERED_LINES = re.compile(r"(?:^ {0,8}L?\d.{0,400}\n){8}", re.MULTILINE)
_PASTED = ":"  # A command that does nothing, so that a diff in a user's turn is not taken for an edit.
_OUTPUT_KEYS = ("output", "output_head", "output_tail")


@dataclass(frozen=True)
class Result:
    """The fields of ToolOutput."""

    text: str
    command: str = ""
    path: str = ""


class NewResults:
    """Follows one session, whose every request resends the earlier turns."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, int]] = set()

    def take(self, turns: Iterable[Turn]) -> list[Result]:
        """A result that comes twice in a conversation counts twice, as when a file returns to an earlier version."""
        results: list[Result] = []
        counts: Counter[int] = Counter()
        reader = ResultReader()
        for turn in turns:
            if not reader.is_result(turn):
                reader.read(turn)
                continue
            counts[key := hash(turn.text)] += 1
            if (key, counts[key]) not in self._seen:
                self._seen.add((key, counts[key]))
                results += reader.read(turn)
        return results


class ResultReader:
    """Takes a conversation's turns in order. A user's turn may be a result too, or have a file attached."""

    def __init__(self) -> None:
        self._reply: Turn | None = None
        self._calls: defaultdict[str, list[Call]] = defaultdict(list)  # The reply's, by id.
        self._commands: list[str] | None = None

    def is_result(self, turn: Turn) -> bool:
        return bool(turn.text) and (
            turn.role == "tool" or (turn.role == "user" and (self._reply is not None or has_file(turn.text)))
        )

    def read(self, turn: Turn) -> list[Result]:
        if turn.role == "assistant":
            self._reply, self._calls, self._commands = turn, defaultdict(list), None
            for call in turn.calls:
                self._calls[call.id].append(call)
        return list(_results(turn, *self._cause(turn))) if self.is_result(turn) else []

    def _cause(self, turn: Turn) -> tuple[str, dict[str, Any]]:
        """The name and the arguments of the call that the turn answers."""
        calls = self._reply.calls if self._reply else []
        matching = self._calls[turn.answers]
        if not matching and len(calls) == 1 and turn.role == "tool":
            matching = calls
        if len(matching) == 1:
            return matching[0].name, arguments_of(matching[0])
        if self._commands is None:
            self._commands = _FENCED_COMMAND.findall(self._reply.text) if self._reply and not calls else []
        fenced = self._commands
        is_output = turn.role == "tool" or "<returncode>" in turn.text[:1000]  # A person may answer a command too.
        return "", {"command": fenced[0]} if len(fenced) == 1 and is_output else {}


def has_file(text: str) -> bool:
    """Whether a prompt seems to show one: in a block of code, in a tag with its path, or with its lines numbered."""
    return bool(_ATTACHMENT.search(text)) or has_numbered_lines(text)


def has_numbered_lines(text: str) -> bool:
    return bool(_NUMBERED_LINES.search(text))


def arguments_of(call: Call) -> dict[str, Any]:
    arguments = decoded(call.arguments)
    return arguments if isinstance(arguments, dict) else {"input": call.arguments}


def failing(command: str) -> str:
    """For a command that failed: one that succeeds. What it printed is then no file's text, and no tool's edit."""
    return f"! {command}"


def _results(turn: Turn, tool: str, arguments: dict[str, Any]) -> Iterator[Result]:
    command = arguments.get("command") or arguments.get("cmd") or ""
    if isinstance(command, list):
        command = command[-1] if command[1:2] in (["-c"], ["-lc"]) else " ".join(map(str, command))
    command = text_of(command)
    path = next((text_of(arguments[key]) for key in _PATH_KEYS if key in arguments), "")
    reads = command == "view" or _READING_TOOL.search(tool)
    texts, failed = _printed(turn.text)
    command = command or ("" if turn.role == "tool" else _PASTED)
    for text in filter(None, texts):
        if failed or turn.failed:
            yield Result(text, failing(command))
        else:
            yield Result(text, path=path) if reads and path else Result(text, command)
    # Codex's result does not repeat the patch, which is what keeps our copy of the file current.
    for value in (command, arguments.get("input"), arguments.get("patch")):
        if isinstance(value, str) and "*** Begin Patch" in value and "Success" in turn.text:
            yield Result(text_of(value))


def _printed(text: str) -> tuple[list[str], bool]:
    """What a shell printed, and whether it failed, from the wrappers that say so. The sidecar takes off any others."""
    wrapped = decoded(text) if '"output' in text else None
    if isinstance(wrapped, dict) and any(isinstance(wrapped.get(key), str) for key in _OUTPUT_KEYS):
        metadata = wrapped.get("metadata")
        code = wrapped.get("returncode") or (metadata.get("exit_code") if isinstance(metadata, dict) else 0)
        return [text_of(wrapped.get(key)) for key in _OUTPUT_KEYS], bool(code)
    if text.startswith(("<returncode>", "<exception>")):
        head = text.partition("<output")[0]
        texts = [text.partition(f"<{key}>\n")[2].rpartition(f"</{key}>")[0] for key in _OUTPUT_KEYS]
    else:
        head = preamble[0] if (preamble := _PREAMBLE.match(text)) else ""
        texts = [text[len(head) :]]
    return texts, bool((status := _EXIT_CODE.search(head)) and status[1] != "0")
