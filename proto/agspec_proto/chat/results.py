"""Finds the tool results in a conversation, each with what its call says about it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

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
# Text that a user pasted gets the shell's no-op as its command, so that the sidecar takes no diff in it for an edit.
_PASTED = ":"
_OUTPUT_KEYS = ("output", "output_head", "output_tail")


@dataclass(frozen=True)
class Result:
    """A tool's result, with the command that printed it or the path that it was read from, if that is known."""

    text: str
    command: str = ""
    path: str = ""


class _Cause(NamedTuple):
    """The call that a result answers. The tool is empty if its name is not known."""

    tool: str
    arguments: dict[str, Any]


class _Printed(NamedTuple):
    texts: list[str]
    failed: bool


class NewResults:
    """Picks out the results that are new to one session, whose every request resends the earlier turns."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, int]] = set()

    def take(self, turns: Iterable[Turn]) -> list[Result]:
        """Returns the results that this method has not returned before.

        A result that comes twice in a conversation counts twice, as when a file returns to an earlier version.
        """
        results: list[Result] = []
        counts: Counter[int] = Counter()
        reader = ResultReader()
        for turn in turns:
            if not reader.is_result(turn):
                reader.read(turn)
                continue
            key = hash(turn.text)
            counts[key] += 1
            if (key, counts[key]) not in self._seen:
                self._seen.add((key, counts[key]))
                results += reader.read(turn)
        return results


class ResultReader:
    """Takes a conversation's turns in order. A user's turn may be a result too, or have a file attached."""

    def __init__(self) -> None:
        self._reply: Turn | None = None
        self._calls: defaultdict[str, list[Call]] = defaultdict(list)  # These are the last reply's calls, by id.
        self._commands: list[str] = []  # These are the commands in the last reply's blocks of code.
        self._has_searched_reply = False

    def is_result(self, turn: Turn) -> bool:
        if not turn.text:
            return False
        if turn.role == "user":
            return self._reply is not None or has_file(turn.text)
        return turn.role == "tool"

    def read(self, turn: Turn) -> list[Result]:
        if turn.role == "assistant":
            self._reply = turn
            self._calls = defaultdict(list)
            self._has_searched_reply = False
            for call in turn.calls:
                self._calls[call.id].append(call)
        return list(_results(turn, self._cause(turn))) if self.is_result(turn) else []

    def _cause(self, turn: Turn) -> _Cause:
        calls = self._reply.calls if self._reply else []
        matching = self._calls[turn.answers]
        if not matching and len(calls) == 1 and turn.role == "tool":
            matching = calls
        if len(matching) == 1:
            return _Cause(matching[0].name, arguments_of(matching[0]))
        if not self._has_searched_reply:
            self._commands = _FENCED_COMMAND.findall(self._reply.text) if self._reply and not calls else []
            self._has_searched_reply = True
        is_output = turn.role == "tool" or "<returncode>" in turn.text[:1000]  # A person may answer a command too.
        if len(self._commands) == 1 and is_output:
            return _Cause("", {"command": self._commands[0]})
        return _Cause("", {})


def has_file(text: str) -> bool:
    """Returns whether a prompt seems to show a file: in a block of code, in a tag with its path, or line-numbered."""
    return bool(_ATTACHMENT.search(text)) or has_numbered_lines(text)


def has_numbered_lines(text: str) -> bool:
    return bool(_NUMBERED_LINES.search(text))


def arguments_of(call: Call) -> dict[str, Any]:
    arguments = decoded(call.arguments)
    return arguments if isinstance(arguments, dict) else {"input": call.arguments}


def failing(command: str) -> str:
    """Returns a failed command negated, so that its output is taken for neither a file's text nor a tool's edit."""
    return f"! {command}"


def _results(turn: Turn, cause: _Cause) -> Iterator[Result]:
    tool, arguments = cause
    command = arguments.get("command") or arguments.get("cmd") or ""
    if isinstance(command, list):
        command = command[-1] if command[1:2] in (["-c"], ["-lc"]) else " ".join(map(str, command))
    command = text_of(command)
    path = next((text_of(arguments[key]) for key in _PATH_KEYS if key in arguments), "")
    reads = command == "view" or _READING_TOOL.search(tool)
    texts, failed = _printed(turn.text)
    if not command and turn.role != "tool":
        command = _PASTED
    for text in filter(None, texts):
        if failed or turn.failed:
            yield Result(text, failing(command))
        elif reads and path:
            yield Result(text, path=path)
        else:
            yield Result(text, command)
    # Codex's result does not repeat the patch, which is what keeps our copy of the file current.
    for value in (command, arguments.get("input"), arguments.get("patch")):
        if isinstance(value, str) and "*** Begin Patch" in value and "Success" in turn.text:
            yield Result(text_of(value))


def _printed(text: str) -> _Printed:
    """Returns what a shell printed and whether it failed, from wrappers that say so. The sidecar strips any others."""
    wrapped = decoded(text) if '"output' in text else None
    if isinstance(wrapped, dict) and any(isinstance(wrapped.get(key), str) for key in _OUTPUT_KEYS):
        metadata = wrapped.get("metadata")
        code = wrapped.get("returncode")
        if not code and isinstance(metadata, dict):
            code = metadata.get("exit_code")
        return _Printed([text_of(wrapped.get(key)) for key in _OUTPUT_KEYS], failed=bool(code))
    if text.startswith(("<returncode>", "<exception>")):
        head = text.partition("<output")[0]
        texts = [text.partition(f"<{key}>\n")[2].rpartition(f"</{key}>")[0] for key in _OUTPUT_KEYS]
    else:
        preamble = _PREAMBLE.match(text)
        head = preamble[0] if preamble else ""
        texts = [text[len(head) :]]
    status = _EXIT_CODE.search(head)
    return _Printed(texts, failed=status is not None and status[1] != "0")
