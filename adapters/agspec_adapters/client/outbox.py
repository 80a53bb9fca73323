"""The client's bounded queue of events, which also keeps sent ones for a restarted sidecar."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import Literal

from agspec_proto.endpoints import MAX_EVENT_CHARS

MAX_CHARS = 32 << 20
MAX_EVENTS = 4096


@dataclass(frozen=True)
class Event:
    kind: Literal["file_opened", "file_edited", "file_deleted", "tool_output"]
    origin: str
    """A file's path, or the command behind an output."""
    text: str

    @property
    def chars(self) -> int:
        return len(self.origin) + len(self.text)


class Outbox:
    """When it is full, the oldest events go first, and sent ones before unsent. Not thread-safe."""

    def __init__(self) -> None:
        self.unsent: deque[Event] = deque()
        self._sent: deque[Event] = deque()
        self._chars = 0

    def put(self, event: Event) -> int:
        """Return how many unsent events had to make room."""
        if event.chars > MAX_EVENT_CHARS:
            return 1
        self.unsent.append(event)
        self._chars += event.chars
        dropped = 0
        while self._chars > MAX_CHARS or len(self.unsent) + len(self._sent) > MAX_EVENTS:
            dropped += not self._sent
            self._chars -= (self._sent or self.unsent).popleft().chars
        return dropped

    def oldest(self, chars: int) -> list[Event]:
        """The unsent events that fit in `chars`, and always the first."""
        totals = enumerate(itertools.accumulate(event.chars for event in self.unsent))
        count = next((max(number, 1) for number, total in totals if total > chars), len(self.unsent))
        return list(itertools.islice(self.unsent, count))

    def mark_sent(self, event: Event) -> None:
        if not self.unsent or self.unsent[0] is not event:
            return  # It made room while it was on its way.
        self.unsent.popleft()
        replaces = event.kind in ("file_edited", "file_deleted")
        outdated = [old for old in self._sent if old == event or (replaces and old.origin == event.origin)]
        for old in outdated:
            self._sent.remove(old)
            self._chars -= old.chars
        self._sent.append(event)

    def resend(self) -> None:
        self.unsent.extendleft(reversed(self._sent))
        self._sent.clear()
