"""Indexes a session's events, such as opened files and tool outputs, which come from its clients or from the disk."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from agspec_core.text.tokenizer import Tokenizer
from agspec_proto.files.screening import reason_to_skip
from agspec_sidecar.store.limits import LimitError
from agspec_sidecar.store.sessions import Session, Sessions
from agspec_sidecar.store.text_store import Event
from agspec_sidecar.store.tokenizer_slot import TokenizerSlot
from agspec_sidecar.watch.watcher import Watcher

_BYTES_PER_CHAR = 20  # The index takes this much for each form that a text is held in, such as raw or JSON-escaped.


class Intake:
    def __init__(self, sessions: Sessions, tokenizers: TokenizerSlot, watcher: Watcher | None) -> None:
        self._sessions = sessions
        self._tokenizers = tokenizers
        self._watcher = watcher
        self._reviving = ThreadPoolExecutor(1, thread_name_prefix="reviving")
        if watcher:
            sessions.on_end = watcher.forget

    def take(self, session: Session, event: Event) -> None:
        """Indexes the event, or queues it until there is a tokenizer. Raises LimitError if there is no room."""
        memory = self._sessions.memory
        counts = self._sessions.counts
        limit = self._sessions.limits.file_chars
        if event.chars > limit:
            counts.skipped_files["oversized"] += 1
            raise LimitError(f"the event has {event.chars} characters, and the limit is {limit}")
        memory.make_room()
        forms = session.forms
        # Older text gives way, so only what could not fit by itself is refused, or what piles up with no tokenizer.
        needed = _BYTES_PER_CHAR * len(forms) * event.chars + session.store.pending_chars
        if event.text and needed > memory.session_bytes:
            counts.refused_events += 1
            raise LimitError(f"the text does not fit the session's limit, which is now {memory.session_bytes} bytes")
        session.events += 1
        # Sessions that name the same group, as one task's rollouts do, share a store. `member` says whose event it is.
        session.store.keep(replace(event, member=session.member), forms)
        if tokenizer := self._tokenizers.tokenizer:
            self.index_pending(session, tokenizer)

    def revive(self, session: Session) -> None:
        """Indexes an evicted session's files again on another thread, so that its request need not wait."""
        tokenizer = self._tokenizers.tokenizer
        if session.store.is_dormant and tokenizer:
            session.store.is_dormant = False
            self._reviving.submit(self.index_pending, session, tokenizer)

    def index_pending(self, session: Session, tokenizer: Tokenizer) -> None:
        opened = session.store.index_pending(tokenizer)
        self._sessions.keep_within_room(session.store)  # The oldest text goes if this one session is over its limit.
        for file in opened:
            if self._watcher and file.path and not reason_to_skip(file.path, file.text):
                listener = functools.partial(self._changed, session, file.path)
                with contextlib.suppress(OSError, ValueError):  # Not every name can be a path.
                    self._watcher.follow(session, file.path, file.text, listener)
                if not self._sessions.is_live(session):
                    self._watcher.forget(session)

    def _changed(self, session: Session, path: str, text: str | None) -> None:
        with contextlib.suppress(LimitError):
            self.take(session, Event("file_deleted" if text is None else "file_edited", text or "", path))
