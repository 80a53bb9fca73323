"""Reads logged agent sessions. A file's format is told from its contents, never its name."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from agspec_core.offline.logs import (
    aider,
    atif,
    chatdev,
    claude_code,
    codex,
    gemini_cli,
    messages,
    opencode,
    openhands,
    parquet,
    pi,
    requests,
    swe_agent,
    torn_lines,
    traces,
    verl,
    vllm_log,
    workload,
)
from agspec_core.offline.logs.conversation import without_copies
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import MessageError
from agspec_proto.files.json_data import SchemaError, json_values
from agspec_proto.files.text import FileError, read_unpacked, text_of

T = TypeVar("T")

_ADVICE = (
    "docs/measure.md lists the formats. For any other agent, record its requests with the setting `record` "
    "(agspec serve MODEL --agspec-record FOLDER), or convert its log to ATIF"
)
_UNKNOWN = f"not a log of a known kind. {_ADVICE}"
_NOTES = ("md", "txt", "log")
# Rotation adds a number or a date after the suffix, and packing adds another suffix.
_LOG_NAME = re.compile(r"\.(jsonl?|ndjson|traj|parquet|md|txt|log)(?:[._-]\d[\dTZ:._-]{0,30})?(?:\.gz|\.zstd?)?$", re.I)
_SKIPPED_FOLDERS = {"node_modules", "__pycache__", "__MACOSX"}


class _Entry(NamedTuple):
    path: Path
    line: int
    value: Any


class UnknownFormatError(FileError):
    pass


class OtherFileError(FileError):
    """A file in a folder is no log, and does not look like one. Notes and source code often lie beside logs."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "not a log")
        self.path = path


class BrokenLogError(FileError):
    """The format is known, and the file does not follow it."""


def load(paths: Sequence[Path], on_skip: Callable[[FileError], None]) -> list[Trajectory]:
    """Returns the sessions in files and folders. An unreadable file goes to `on_skip`, unless it is the only path."""
    seen: set[Path] = set()

    def read_logs(source: Path, in_folder: bool) -> list[Trajectory]:
        if source.resolve() in seen:
            return []
        seen.add(source.resolve())
        try:
            if in_folder and not source.is_dir() and not may_be_log(source):
                raise OtherFileError(source)
            return read(source, on_skip)
        except FileError as error:
            if in_folder and isinstance(error, UnknownFormatError) and _kind(source) in _NOTES:
                raise OtherFileError(source) from error
            if len(paths) == 1 or not source.exists():
                raise
            on_skip(error)
            return []

    trajectories = [trajectory for _, found in each_source(paths, read_logs, on_skip) for trajectory in found]
    if not trajectories:
        raise FileError(paths[0], f"holds no agent logs that can be read. {_ADVICE}")
    return without_copies(trajectories)


def each_source(
    paths: Sequence[Path], read_one: Callable[[Path, bool], T], on_skip: Callable[[FileError], None]
) -> Iterator[tuple[Path, T]]:
    """Yields each source with `read_one(source, in_folder)`. A source is a file or an OpenHands session's folder."""
    for path in paths:
        if not path.is_dir():
            yield path, read_one(path, False)
            continue
        for source in _walk(path, on_skip):
            try:
                yield source, read_one(source, True)
            except FileError as error:
                on_skip(error)


def may_be_log(path: Path) -> bool:
    return bool(_kind(path))


def must_be_log(path: Path) -> bool:
    """Returns whether the suffix is one that only logs have, unlike .json or .txt."""
    return _kind(path) in ("traj", "jsonl", "ndjson", "parquet")


def read(source: Path, on_skip: Callable[[FileError], None] | None = None) -> list[Trajectory]:
    """Returns the sessions in a file or a folder of OpenHands events. Without `on_skip`, a broken line raises."""
    if parquet.is_parquet(source):
        rows = (_Entry(source, number, row) for number, row in parquet.rows(source))
        return _with_calls(source, _parse(source, rows))
    files = openhands.event_files(source) if source.is_dir() else [source]
    entries: list[_Entry] = []
    for path in files:
        data = read_unpacked(path)
        try:
            text = text_of(path, data)
            if aider.is_history(text):
                return _with_calls(path, aider.parse(text, path.name))
            if chatdev.is_log(text):
                return _with_calls(path, chatdev.parse(text, path.name))
            if vllm_log.is_log(text):
                entries = [_Entry(path, line, exchange) for line, exchange in vllm_log.exchanges(text)]
                if not entries:
                    raise BrokenLogError(path, vllm_log.ADVICE)
                break
            values = _json_in(path, text)
        except FileError:
            salvaged = torn_lines.salvage(path, data)
            if not (on_skip and salvaged):
                raise
            values = salvaged.values
            for error in salvaged.errors:
                on_skip(error)
        for line, value in values:
            # A list is split into entries, unless it is one conversation in a file of several values.
            is_spread = isinstance(value, list) and (len(values) == 1 or not messages.is_conversation(value))
            items = value if is_spread else [value]
            entries += [_Entry(path, line, item) for item in items]
    return _with_calls(source, _parse(source, entries))


def _json_in(path: Path, text: str) -> list[tuple[int, Any]]:
    if not text.lstrip().startswith(("{", "[")):
        raise UnknownFormatError(path, _UNKNOWN if text.strip() else "is empty", 1)
    try:
        return list(json_values(path, text))
    except FileError as error:
        if _kind(path) in _NOTES and not text.lstrip().startswith('{"'):
            raise UnknownFormatError(path, _UNKNOWN, 1) from error
        raise


def _parse(source: Path, entries: Iterable[_Entry]) -> list[Trajectory]:
    """Returns the entries' sessions. An entry is a whole session, or one of a run of events, messages or requests."""
    trajectories: list[Trajectory] = []
    streams = (
        openhands.Events(source.name, openhands.saved_model(source)),
        traces.Spans(source.name),
        gemini_cli.Records(source.name),
        pi.Entries(source.name),
        codex.Entries(source.name),
        requests.Exchanges(source.name),
        claude_code.Entries(source.name),
        messages.Messages(source.name),
        messages.Rows(source.name),
    )
    line = 0
    try:
        for number, (path, line, entry) in enumerate(entries):
            entry = {"messages": entry} if messages.is_conversation(entry) else entry
            readers = (each for each in (workload, atif, openhands, opencode, swe_agent, verl) if each.takes(entry))
            reader = next(readers, None) if isinstance(entry, dict) else None
            if reader:
                trajectories += reader.parse(entry, f"{source.name}:{line}" if number else source.name)
            elif stream := next((stream for stream in streams if stream.takes(entry)), None):
                stream.add(entry)
            elif number:
                raise SchemaError("this entry is of no known kind, unlike those before it")
            else:
                raise UnknownFormatError(path, _UNKNOWN, line)
        if not line:
            raise UnknownFormatError(source, "is empty", 1)
        return trajectories + [trajectory for stream in streams for trajectory in stream.finish()]
    except (SchemaError, MessageError, json.JSONDecodeError) as error:
        raise BrokenLogError(path, error, line) from error
    except RecursionError as error:
        raise BrokenLogError(path, "the JSON is nested too deeply", line) from error


def _with_calls(source: Path, trajectories: list[Trajectory]) -> list[Trajectory]:
    found = [trajectory for trajectory in trajectories if trajectory.calls]
    if not found:
        kinds = [kind for trajectory in trajectories for kind in trajectory.unread]
        cause = f", but entries of the unknown kind {kinds[0][:60]!r}" if kinds else ""
        raise BrokenLogError(source, f"holds no replies of a model{cause}. {_ADVICE}")
    return found


def _kind(path: Path) -> str:
    """Returns the suffix that marks the name as a log's, or an empty string."""
    found = _LOG_NAME.search(path.name)
    return found[1].lower() if found else ""


def _walk(root: Path, on_skip: Callable[[FileError], None]) -> Iterator[Path]:
    """Yields a folder's sources.

    Hidden entries hold version control and secrets, so they are left out, except for aider's history.
    """
    for name, folders, files in os.walk(root, onerror=lambda error: on_skip(FileError(error.filename, error.strerror))):
        folder = Path(name)
        if openhands.event_files(folder):
            folders.clear()
            yield folder
            continue
        folders[:] = sorted(each for each in folders if not each.startswith(".") and each not in _SKIPPED_FOLDERS)
        for file in sorted(files):
            if (not file.startswith(".") or file.startswith(".aider.chat.history")) and (folder / file).is_file():
                yield folder / file
