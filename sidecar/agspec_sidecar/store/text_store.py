"""Holds the text of one session (an agent run), or of a group of sessions that share their text."""

import contextlib
import itertools
import secrets
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import structlog

from agspec_core import _native
from agspec_core.corpora.live import Indexer
from agspec_core.corpora.workspace import View
from agspec_core.text.forms import Form
from agspec_core.text.tokenizer import Tokenizer
from agspec_core.text.views import File

BYTES_PER_TOKEN = 80  # Memory limits assume that an indexed token takes this much.

log = structlog.get_logger()
# Epochs start at random, since a client may compare them with a restarted sidecar's or another replica's.
_epochs = itertools.count(1 + secrets.randbits(62))


@dataclass(frozen=True)
class Event:
    kind: Literal["file_opened", "file_edited", "file_deleted", "tool_output"]
    text: str = ""
    path: str = ""
    command: str = ""
    member: int = 0  # This is the sending session's number within its group.

    @property
    def chars(self) -> int:
        return len(self.text) + len(self.path) + len(self.command)


class TextStore:
    """Holds an index, and queues events until there is a tokenizer to index them. Any thread may call it."""

    def __init__(self, index_kind: _native.IndexKind, skipped: Counter[str]) -> None:
        self.last_used = 0.0
        self.is_lasting = False
        """The store has had an agent's adapter, a group or a second request. Other stores are evicted first."""
        self.is_dormant = False
        """The store's index was evicted, and its files wait as events for the next use."""
        self.epoch = next(_epochs)
        """Text that was sent in another epoch, of this store or any other, is not here."""
        self.members = itertools.count()
        self._index_kind = index_kind
        self._skipped = skipped  # Texts that are not indexed are counted here by reason.
        self._lock = threading.Lock()  # This lock guards the three fields below, and is never held for long.
        self._index: _native.LiveIndex | None = None
        self._pending: deque[tuple[Event, Sequence[Form]]] = deque()
        self._pending_chars = 0
        self._indexing = threading.Lock()
        self._indexer: Indexer | None = None

    @property
    def index(self) -> _native.LiveIndex:
        with self._lock:
            self._index = self._index or _native.LiveIndex(self._index_kind)
            return self._index

    @property
    def token_count(self) -> int:
        index = self._index
        return index.token_count() if index else 0

    @property
    def bytes(self) -> int:
        index = self._index
        indexer = self._indexer
        return (
            self._pending_chars
            + (index.memory_bytes() if index else 0)
            + (indexer.workspace.held_bytes if indexer else 0)
        )

    @property
    def pending_chars(self) -> int:
        return self._pending_chars

    @property
    def workspace_bytes(self) -> int:
        indexer = self._indexer
        return indexer.workspace.index.workspace_bytes() + indexer.workspace.held_bytes if indexer else 0

    @property
    def is_busy(self) -> bool:
        """Returns whether the index is in use, so that evicting the store would free nothing yet."""
        return self._indexing.locked() or self.has_requests

    @property
    def has_requests(self) -> bool:
        index = self._index
        return index is not None and index.request_count() > 0

    def keep(self, event: Event, forms: Sequence[Form]) -> None:
        """Queues the event. Its files are to be indexed in each of `forms`, such as JSON-escaped or as a diff."""
        with self._lock:
            self._pending.append((event, forms))
            self._pending_chars += event.chars

    def has_pending(self) -> bool:
        return bool(self._pending) or self._indexing.locked()

    def evict(self) -> bool:
        """Frees the index but keeps the files' text, which is much smaller.

        The text goes too if the store is evicted a second time, or is not lasting. Running requests keep the old
        index until they end. Returns False, and changes nothing, while the store is being indexed.
        """
        if not self._indexing.acquire(blocking=False):
            return False
        try:
            with self._lock:
                old = self._index, self._indexer
                if self._indexer:
                    workspace = self._indexer.workspace
                    forms = tuple(workspace.forms)
                    self._pending.extendleft((_event_for(view), forms) for view in reversed(workspace.views))
                if self.is_dormant or not self.is_lasting:
                    self.epoch = next(_epochs)
                    self._pending.clear()
                self._index = self._indexer = None
                self._pending_chars = sum(event.chars for event, _ in self._pending)
                self.is_dormant = bool(self._pending)
        finally:
            self._indexing.release()
        del old  # The old index is freed only here, outside the locks.
        return True

    def shed(self, room: int) -> bool:
        """Drops the oldest text, until files take at most half of `room` bytes, and other text a quarter of the rest.

        Returns False, and changes nothing, while the store is being indexed.
        """
        if not self._indexing.acquire(blocking=False):
            return False
        try:
            self.index.compact()
            size = self.workspace_bytes
            if self._indexer and size > room // 2:
                self._indexer.workspace.keep_latest(room / 2 / size)
            smaller = self.index.shed(max(0, room - self.workspace_bytes) // 4 // BYTES_PER_TOKEN)
            with self._lock:
                self._index = smaller
            if self._indexer:
                self._indexer.move_to(smaller)
        finally:
            self._indexing.release()
        return True

    def index_pending(self, tokenizer: Tokenizer) -> list[File]:
        """When this returns, every event kept before the call is indexed. Returns the files that were opened."""
        opened: list[File] = []
        with self._indexing:
            self.is_dormant = False
            while True:
                with self._lock:
                    if not self._pending:
                        return opened
                    event, forms = self._pending.popleft()
                    self._pending_chars -= event.chars
                with _logged(event.chars):
                    opened += _add(self._indexer_with(tokenizer), event, forms)

    def _indexer_with(self, tokenizer: Tokenizer) -> Indexer:
        self._indexer = self._indexer or Indexer(self.index, tokenizer, self._skipped)
        return self._indexer


@contextlib.contextmanager
def _logged(chars: int) -> Iterator[None]:
    """Logs an error instead of raising it, which would break the stream and make its client resend for ever."""
    try:
        yield
    except Exception as error:
        log.error("event_not_indexed", error=type(error).__name__, chars=chars)


def _event_for(view: View) -> Event:
    """Returns the event that indexes a view again. A view is a file, or the part of one that a tool showed."""
    return Event("file_edited" if view.is_edited else "file_opened", view.text, view.path, member=view.member)


def _add(indexer: Indexer, event: Event, forms: Sequence[Form]) -> list[File]:
    indexer.workspace.member = event.member
    if event.kind == "tool_output":
        return indexer.add_tool_output(event.text, forms, event.command, event.path)
    if event.kind == "file_deleted":
        indexer.delete_file(event.path)
        return []
    indexer.add_file(event.path, event.text, forms, replaces=event.kind == "file_edited")
    return [File(event.path, event.text)]
