"""Follows files on disk through edits, renames and deletes."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog
from watchdog import events
from watchdog.observers import Observer

from agspec_sidecar.watch.disk import SkippedError, read_text

Listener = Callable[[str | None], None]
"""A listener gets a file's new text, or None when the file is gone."""

_QUIET_S = 0.05  # A save or a checkout is many events, and the file may be missing between them.
_MAX_DELAY_S = 1.0
_MAX_FILES = 50_000
_CHANGES = [
    events.FileModifiedEvent,
    events.FileCreatedEvent,
    events.FileDeletedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirDeletedEvent,
    events.DirMovedEvent,
]

log = structlog.get_logger()


@dataclass
class _Follower:
    listener: Listener
    sample: list[str]  # The agent was shown these lines, so a file on disk is the same file only if it has them.
    expands_tabs: bool = False
    text_hash: int | None = None

    def fits(self, text: str) -> bool:
        return all(line in text for line in self.sample) or all(line in text.expandtabs() for line in self.sample)


class Watcher(events.FileSystemEventHandler):
    """Tells listeners when their files change. Any thread may call its methods.

    `skipped` counts the files that are not read, by reason. The constructor raises OSError for an unwatchable root.

    Each root is watched whole. A watch for each folder would take an inotify instance, of which a user has 128.
    """

    def __init__(self, roots: Sequence[Path], skipped: Counter[str]) -> None:
        self._roots = [root.resolve(strict=True) for root in roots]
        self._skipped = skipped
        self._changed = threading.Condition()  # This condition guards the five fields below.
        self._followers: dict[Path, dict[Hashable, _Follower]] = {}
        self._paths: dict[Hashable, set[Path]] = {}  # Each owner's paths are listed, so that `forget` visits no others.
        self._dirty: set[Path] = set()
        self._last_event = 0.0
        self._stopped = False
        self._observer = Observer()
        for root in self._roots:
            self._observer.schedule(self, str(root), recursive=True, event_filter=_CHANGES)
        self._observer.start()
        threading.Thread(target=self._run, name="watcher", daemon=True).start()

    def follow(self, owner: Hashable, name: str, shown: str, listener: Listener) -> None:
        """Tells `listener` the text of the file `name` now and after each change, until `forget(owner)`.

        Only a file that holds the text `shown` is followed. So a path in a sandbox is not mistaken
        for ours, and a client cannot have a file read just by naming it.
        """
        lines = [line for line in shown.splitlines() if line.strip()]
        follower = _Follower(listener, sorted(lines[:40], key=len)[-5:])
        for path in dict.fromkeys(Path(os.path.realpath(root / name)) for root in self._roots):
            with self._changed:
                if owner in self._followers.get(path, ()) or len(self._followers) >= _MAX_FILES:
                    return
            text = self._read(path) if any(map(path.is_relative_to, self._roots)) else None
            if text is not None and _proves(follower.sample, text) and follower.fits(text):
                follower.expands_tabs = not all(line in text for line in follower.sample)
                with self._changed:
                    self._followers.setdefault(path, {})[owner] = follower
                    self._paths.setdefault(owner, set()).add(path)
                    self._dirty.add(path)  # The file is read again, as it may have changed meanwhile.
                    self._changed.notify()
                return

    def forget(self, owner: Hashable) -> None:
        with self._changed:
            for path in self._paths.pop(owner, ()):
                del self._followers[path][owner]
                if not self._followers[path]:
                    del self._followers[path]

    def stop(self) -> None:
        self._observer.stop()
        self._observer.join()
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        for path in (Path(os.fsdecode(name)) for name in (event.src_path, event.dest_path) if name):
            with self._changed:
                if event.is_directory:
                    self._dirty.update(each for each in self._followers if each.is_relative_to(path))
                elif path in self._followers:
                    self._dirty.add(path)
                self._last_event = time.monotonic()
                self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._dirty or self._stopped)
                if self._stopped:
                    return
            deadline = time.monotonic() + _MAX_DELAY_S
            while (wait_s := min(self._last_event + _QUIET_S, deadline) - time.monotonic()) > 0:
                time.sleep(wait_s)
            with self._changed:
                work = {path: list(self._followers.get(path, {}).values()) for path in self._dirty}
                self._dirty.clear()
            for path, followers in work.items():
                with _logging_errors():
                    self._tell(path, followers)
            del work, followers  # These variables would keep sessions alive while the thread waits.

    def _tell(self, path: Path, followers: list[_Follower]) -> None:
        for follower in followers:
            text = self._read(path)
            if text and follower.expands_tabs:
                text = text.expandtabs()
            if follower.text_hash != hash(text):
                follower.text_hash = hash(text)
                follower.listener(text)

    def _read(self, path: Path) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            try:
                return read_text(path, self._roots)
            except SkippedError as reason:
                self._skipped[str(reason)] += 1
        return None


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.error("change_not_indexed", error=type(error).__name__)


def _proves(sample: list[str], text: str) -> bool:
    """Returns whether the sample is long enough to identify the file, since a few characters occur in any file."""
    return bool(sample) and sum(map(len, sample)) >= min(40, len(text.strip()) // 2)
