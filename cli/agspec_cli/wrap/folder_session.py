"""Keeps a session on the working folder, for a command that has no adapter."""

import functools
import threading
import time
from collections import Counter
from pathlib import Path

from agspec_adapters import Session
from agspec_adapters.failures import describe
from agspec_cli.wrap import folder_files
from agspec_cli.wrap.command import say
from agspec_sidecar.watch.watcher import Watcher

# Nobody says which files the command opens. So it gets the latest changed ones, and all that change later.
_FIRST_BYTES = 2 << 20
_MIN_FILE_BYTES = 256  # What each counts as, which bounds their number.
_MAX_NEW_FILES = 2000
_POLL_S, _WATCHED_POLL_S = 1.0, 30.0  # Even a watched folder may run out of watches later.
_POLL_FRACTION = 20  # Polling takes at most one part in this many of a core.

_say = functools.cache(say)  # Each thing once.


class _Folder:
    """Sends a folder's latest files to a session, and then all that change."""

    def __init__(self, folder: Path, session: Session) -> None:
        self._folder, self._session = folder, session
        self._new_files: set[Path] = set()
        self._is_watched = folder_files.can_be_watched(folder)
        try:
            self._watcher = Watcher([folder], Counter(), self._follow_new, is_polled=not self._is_watched)
        except OSError:
            self._watcher, self._is_watched = Watcher([folder], Counter(), self._follow_new, is_polled=True), False
        if not self._is_watched:
            _say("too few inotify watches are left for this folder, so changes reach the session a little later")

    def run(self, ended: threading.Event) -> None:
        room, known = _FIRST_BYTES, folder_files.listing(self._folder, _say)
        for each in known:
            if each.size <= min(room, _FIRST_BYTES // 8):
                self._follow(self._folder / each.name)
                room -= max(each.size, _MIN_FILE_BYTES)
        took = 0.0
        while not ended.wait(max(_WATCHED_POLL_S if self._is_watched else _POLL_S, _POLL_FRACTION * took)):
            start, before, known = time.monotonic(), known, folder_files.listing(self._folder, _say)
            self._watcher.notice(self._folder / each.name for each in set(before) ^ set(known))
            took = time.monotonic() - start
        self._watcher.stop()

    def _follow(self, path: Path) -> None:
        self._watcher.follow(self, str(path), None, functools.partial(self._tell, path))

    def _tell(self, path: Path, text: str | None) -> None:
        if text is None:
            self._new_files.discard(path)
            self._session.delete_file(path)
        else:
            self._session.edit_file(path, text)

    def _follow_new(self, paths: list[Path]) -> None:
        for path in folder_files.sources_among(self._folder, paths):
            if len(self._new_files) >= _MAX_NEW_FILES:
                return _say(f"{_MAX_NEW_FILES} files have changed, and no more are followed; have git ignore some")
            self._new_files.add(path)
            self._follow(path)


def follow(session: Session, ended: threading.Event) -> None:
    try:
        _Folder(Path.cwd(), session).run(ended)
    except Exception as error:
        _say(f"the folder is no longer followed ({describe(error)})")
