"""The helper process of `agspec wrap`, so that no fault of a session or a watcher can reach the command.

It says whether a sidecar answers, and closes its stdout. With an $AGSPEC_FOLDER_LEASE, it then follows the folder until
its stdin ends. A command that turns out to be a scaffold ends that early, by writing to that file.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
from pathlib import Path

from agspec_adapters import Session
from agspec_cli.wrap import folder_session
from agspec_cli.wrap.command import say

_PROBE_S = 4.0


class _GivenSession(Session):
    def _new_secret(self) -> str:
        return os.environ.get("AGSPEC_SECRET") or super()._new_secret()

    def say_outage(self) -> None:
        if self._sender and (outage := self._sender.outage(_PROBE_S)):
            if self._settings.url:
                then = "Until one does, drafts can come only from what the requests hold."
            elif "AGSPEC_SECRET" in os.environ:
                then = "If the server is on another machine, pass its --url, so that it gets the folder's files."
            else:
                then = "The adapter will try the URL of the agent's model."
            say(f"no sidecar answers ({outage}). {then}")


def _is_given_up(lease: Path) -> bool:
    with contextlib.suppress(OSError):  # A cleaner of temporary files may have taken it.
        return lease.stat().st_size > 0
    return False


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Windows it shares the command's console.
    logging.disable()  # The command has the screen.
    ended = threading.Event()

    def wait_for_wrap() -> None:
        os.read(sys.stdin.fileno(), 1)
        ended.set()

    with contextlib.closing(_GivenSession()) as session:
        session.say_outage()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if lease := os.environ.get("AGSPEC_FOLDER_LEASE"):
            threading.Thread(target=folder_session.follow, args=(session, ended), daemon=True).start()
            threading.Thread(target=wait_for_wrap, daemon=True).start()
            while not ended.wait(0.2) and not _is_given_up(Path(lease)):
                pass
            ended.set()


if __name__ == "__main__":
    main()
