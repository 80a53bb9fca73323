"""Makes `agspec-sidecar drafting off` outlast a restart, by keeping a file for as long as drafting is off."""

import threading
from pathlib import Path

import structlog

from agspec_core import _native
from agspec_proto.files.storage import write_document
from agspec_proto.files.text import FileError

VERSION = 1

log = structlog.get_logger()


class Switch:
    def __init__(self, path: Path, policy: _native.Policy) -> None:
        self._path = path
        self._policy = policy
        self._lock = threading.Lock()
        if path.exists():
            policy.enabled = False
            log.warning("drafting_still_off", advice="run `agspec-sidecar drafting on`")

    def set(self, drafting: bool) -> None:
        self._policy.enabled = drafting
        self.save()

    def save(self) -> None:
        """Call this now and then, since a cleaner of temporary files may remove the switch's file."""
        try:
            with self._lock:
                if self._policy.enabled:
                    self._path.unlink(missing_ok=True)
                elif not self._path.exists():
                    write_document(self._path, "switch", VERSION, {"drafting": False})
        except (FileError, OSError) as error:
            log.error("switch_not_saved", reason=str(error))
