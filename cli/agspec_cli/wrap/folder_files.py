"""Which of a working folder's files are the project's own, and which of them changed last."""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_GENERATED = {"node_modules", "__pycache__", "venv", "target", "dist", "build"}
_LISTING_S = 30
_WATCH_LIMITS = ("/proc/sys/fs/inotify/max_user_watches", "/proc/sys/user/max_inotify_watches")


class Listed(NamedTuple):
    changed_ns: int
    size: int
    name: str


def listing(folder: Path, say: Callable[[str], None]) -> list[Listed]:
    """The latest first."""
    found, deadline = [], time.monotonic() + _LISTING_S
    by_git = _git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in _walk(folder) if by_git is None else by_git:
        with contextlib.suppress(OSError):
            status = (folder / name).stat()
            found.append(Listed(status.st_mtime_ns, status.st_size, name))
        if time.monotonic() > deadline:
            say(f"{folder} could not be listed in {_LISTING_S} s, so the session may lack its latest files")
            break
    return sorted(found, reverse=True)


def sources_among(folder: Path, paths: Iterable[Path]) -> list[Path]:
    files = [each for each in paths if all(map(_is_source, each.relative_to(folder).parts)) and each.is_file()]
    ignored = set(_git("check-ignore", "-z", "--stdin", names=files) or ()) if files else set()
    return [each for each in files if str(each) not in ignored]


def can_be_watched(folder: Path) -> bool:
    """On Linux each folder takes an inotify watch, and the user's editor needs some too."""
    if sys.platform != "linux":
        return True
    limit = min((int(path.read_text()) for path in map(Path, _WATCH_LIMITS) if path.exists()), default=8192)
    return next(itertools.islice(os.walk(folder), limit // 2, None), None) is None


def _git(*arguments: str, names: Iterable[Path] = ()) -> list[str] | None:
    """The names that it prints. None outside a repository."""
    given = b"".join(os.fsencode(name) + b"\0" for name in names)
    try:
        result = subprocess.run(["git", *arguments], input=given, capture_output=True, timeout=_LISTING_S)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return os.fsdecode(result.stdout).split("\0")[:-1] if result.returncode in (0, 1) else None


def _is_source(part: str) -> bool:
    return not part.startswith(".") and part not in _GENERATED


def _walk(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = filter(_is_source, folders)
        yield from (str(Path(parent, name)) for name in names if _is_source(name))
