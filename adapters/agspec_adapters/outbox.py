"""The client's bounded queue of events, which also keeps sent files for a restarted sidecar."""

from collections import deque
from dataclasses import dataclass
from typing import Literal

from agspec_proto.endpoints import MAX_EVENT_CHARS

MAX_CHARS = 32 << 20
MAX_EVENTS = 4096


@dataclass(frozen=True)
class Event:
    kind: Literal["file_opened", "file_edited", "tool_output"]
    path: str
    text: str


class Outbox:
    """When it is full, the oldest events go first, and sent ones before unsent. Not thread-safe."""

    def __init__(self) -> None:
        self.unsent: deque[Event] = deque()
        self._sent_files: deque[Event] = deque()
        self._chars = 0

    def put(self, event: Event) -> int:
        """Return how many unsent events had to make room."""
        if len(event.text) + len(event.path) > MAX_EVENT_CHARS:
            return 1
        self.unsent.append(event)
        self._chars += len(event.text)
        dropped = 0
        while self._chars > MAX_CHARS or len(self.unsent) + len(self._sent_files) > MAX_EVENTS:
            dropped += not self._sent_files
            self._chars -= len((self._sent_files or self.unsent).popleft().text)
        return dropped

    def mark_sent(self, event: Event) -> None:
        if not self.unsent or self.unsent[0] is not event:
            return  # It made room while it was on its way.
        self.unsent.popleft()
        if event.kind == "tool_output":
            self._chars -= len(event.text)  # The next prompt will bring it back.
            return
        outdated = [
            old
            for old in self._sent_files
            if old.path == event.path and (event.kind == "file_edited" or old.text == event.text)
        ]
        for old in outdated:
            self._sent_files.remove(old)
            self._chars -= len(old.text)
        self._sent_files.append(event)

    def resend_files(self) -> None:
        self.unsent.extendleft(reversed(self._sent_files))
        self._sent_files.clear()
