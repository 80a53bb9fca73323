"""Queues an agent's file changes and tool outputs for the sidecar, and keeps sent ones in case it restarts."""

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
    """The origin is a file's path, or the command behind an output."""
    text: str

    @property
    def chars(self) -> int:
        return len(self.origin) + len(self.text)


class Outbox:
    """A full outbox drops its oldest events first, and sent events before unsent ones. It is not thread-safe."""

    def __init__(self) -> None:
        self.unsent: deque[Event] = deque()
        self._sent: deque[Event] = deque()
        self._chars = 0

    def put(self, event: Event) -> int:
        """Returns how many unsent events were dropped, either to make room or for being too large."""
        if event.chars > MAX_EVENT_CHARS:
            return 1
        self.unsent.append(event)
        self._chars += event.chars
        dropped = 0
        while self._chars > MAX_CHARS or len(self.unsent) + len(self._sent) > MAX_EVENTS:
            if self._sent:
                self._chars -= self._sent.popleft().chars
            else:
                self._chars -= self.unsent.popleft().chars
                dropped += 1
        return dropped

    def oldest(self, chars: int) -> list[Event]:
        """Returns the oldest unsent events that fit in `chars`. The first is included even if it does not fit."""
        events: list[Event] = []
        total = 0
        for event in self.unsent:
            total += event.chars
            if events and total > chars:
                break
            events.append(event)
        return events

    def mark_sent(self, event: Event) -> None:
        if not self.unsent or self.unsent[0] is not event:
            return  # The event was dropped to make room while it was being sent.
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
