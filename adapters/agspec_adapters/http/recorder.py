"""Logs served conversations for replay, in a folder of bounded size that only its owner can read.

Each line is one request with its replies. Each API server process writes files of its own.
"""

import contextlib
import json
import os
import queue
import threading
import time
from pathlib import Path
from typing import Any

from agspec_adapters.failures import Failures
from agspec_proto.chat import record
from agspec_proto.chat.replies import ReplyReader
from agspec_proto.tags import Tags, session_id

_FILES = 16  # A full folder has about this many files.
_MAX_QUEUED = 256
_PREFIX = "agspec-record-"


class Recorder:
    """The constructor creates the folder, and raises OSError if the folder cannot be written."""

    def __init__(self, folder: Path, max_bytes: int, failures: Failures) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} cannot be written")
        self._folder = folder.absolute()
        self._max_bytes = max_bytes
        self._failures = failures
        self._queue: queue.Queue[dict[str, Any]] = queue.Queue(_MAX_QUEUED)
        self._file: Path | None = None
        threading.Thread(target=self._run, name="agspec-recorder", daemon=True).start()

    def put(self, tags: Tags, served_model: str, body: dict[str, Any], response: ReplyReader) -> None:
        """Queues a call for the log. The log names a session by a hash, since its secret gives access to its text."""
        try:
            self._queue.put_nowait(record.exchange(session_id(tags.secret), tags.role, served_model, body, response))
        except queue.Full:
            self._failures.add("call not recorded", "the disk is not keeping up")

    def _run(self) -> None:
        while True:
            with self._failures.guarded("call not recorded"):
                self._write(json.dumps(self._queue.get()).encode() + b"\n")

    def _write(self, line: bytes) -> None:
        if len(line) > self._max_bytes:
            return self._failures.add("call not recorded", "it is larger than `record-size`")
        sizes = {}
        for path in sorted(self._folder.glob(f"{_PREFIX}*.jsonl")):
            with contextlib.suppress(FileNotFoundError):  # Another process may be making room too.
                sizes[path] = path.stat().st_size
        for path in list(sizes):
            if sum(sizes.values()) + len(line) > self._max_bytes:
                path.unlink(missing_ok=True)
                del sizes[path]
        if self._file not in sizes or sizes[self._file] + len(line) > self._max_bytes // _FILES:
            self._file = self._folder / f"{_PREFIX}{time.time_ns()}-{os.getpid()}.jsonl"
        descriptor = os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
        try:
            if os.write(descriptor, line) < len(line):
                os.ftruncate(descriptor, sizes.get(self._file, 0))  # Half a line would spoil the whole file.
                raise OSError("the disk is full")
        finally:
            os.close(descriptor)
