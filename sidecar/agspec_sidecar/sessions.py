"""The sidecar's live sessions, from their first mention to their close or expiry."""

import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import structlog

from agspec_core import _native
from agspec_core.corpora import Corpora
from agspec_core.forms import Form
from agspec_core.tokenizer import Tokenizer
from agspec_proto.endpoints import MAX_EVENT_CHARS
from agspec_proto.tags import is_secret, session_id

IDLE_EXPIRY_S = 3600.0
MAX_SESSION_CHARS = 64 << 20
_REMEMBERED_CLOSES = 100_000

log = structlog.get_logger()


class SessionClosedError(Exception):
    pass


class EventRefusedError(Exception):
    pass


@dataclass(frozen=True)
class Event:
    text: str
    path: str | None = None
    """None for a tool's output."""
    command: str = ""


class Holding:
    """The text of one session, or of all the sessions in a group."""

    def __init__(self, engine: _native.Engine) -> None:
        self.index = _native.Session(engine)
        self.lock = threading.Lock()  # Guards `corpora`, and the pending events of each session.
        self.corpora: Corpora | None = None


class LiveSession:
    """A session's index, and the events that wait for a tokenizer. Thread-safe."""

    def __init__(self, holding: Holding, now: float) -> None:
        self.holding = holding
        self.index = holding.index
        self.last_used = now
        self.forms: Sequence[Form] | None = None
        """None until an adapter opens the session."""
        self._pending: deque[Event] = deque()
        self._chars = 0

    def keep(self, event: Event) -> None:
        size = len(event.text) + len(event.path or event.command)
        if size > MAX_EVENT_CHARS:
            raise EventRefusedError(f"the event has {size} characters, and the limit is {MAX_EVENT_CHARS}")
        with self.holding.lock:
            if self._chars + size > MAX_SESSION_CHARS:
                raise EventRefusedError(f"the session has reached its limit of {MAX_SESSION_CHARS} characters")
            self._chars += size
            self._pending.append(event)

    def has_pending(self) -> bool:
        with self.holding.lock:
            return bool(self._pending)

    def index_pending(self, tokenizer: Tokenizer) -> None:
        """When this returns, every event kept before the call is indexed."""
        with self.holding.lock:
            while self._pending:
                corpora = self.holding.corpora = self.holding.corpora or Corpora(self.index, tokenizer)
                event = self._pending.popleft()
                try:
                    if event.path is None:
                        corpora.add_tool_output(event.text, self.forms or (), event.command)
                    else:
                        corpora.add_file(event.path, event.text, self.forms or ())
                except Exception as error:
                    # Raising would break the stream, and its client would resend the event for ever.
                    log.error("event_not_indexed", error=type(error).__name__, chars=len(event.text))


class Sessions:
    """Finds sessions by their secrets, of which it keeps only hashes. Thread-safe."""

    def __init__(self, engine: _native.Engine, clock: Callable[[], float] = time.monotonic) -> None:
        self._engine = engine
        self._clock = clock
        self._lock = threading.Lock()
        self._live: dict[str, LiveSession] = {}
        self._groups: weakref.WeakValueDictionary[str, Holding] = weakref.WeakValueDictionary()
        self._closed: OrderedDict[str, None] = OrderedDict()

    def open(self, secret: str, forms: Sequence[Form], group: str = "") -> None:
        session = self._get_or_create(secret, group)
        if session.forms is None:
            session.forms = forms
            log.info("session_opened", session=session_id(secret), forms=[form.name.lower() for form in forms])

    def find(self, secret: str) -> LiveSession | None:
        with self._lock:
            session = self._live.get(session_id(secret))
            if session:
                session.last_used = self._clock()
            return session

    def index_for_request(self, secret: str, group: str = "") -> _native.Session:
        """The tagged session's index, or one that ends with the request."""
        try:
            return self._get_or_create(secret, group).index if is_secret(secret) else _native.Session(self._engine)
        except SessionClosedError:
            return _native.Session(self._engine)

    def close(self, secret: str) -> None:
        name = session_id(secret)
        with self._lock:
            session = self._live.pop(name, None)
            self._closed[name] = None
            if len(self._closed) > _REMEMBERED_CLOSES:
                self._closed.popitem(last=False)
        if session:
            log.info("session_closed", session=name, indexed_tokens=session.index.token_count())

    def expire_idle(self) -> None:
        """Unlike a closed session, an expired one may be opened again."""
        oldest = self._clock() - IDLE_EXPIRY_S
        with self._lock:
            names = [name for name, session in self._live.items() if session.last_used < oldest]
            expired = {name: self._live.pop(name) for name in names}  # Freed outside the lock.
        for name in expired:
            log.info("session_expired", session=name)

    def all(self) -> list[LiveSession]:
        with self._lock:
            return list(self._live.values())

    def _get_or_create(self, secret: str, group: str) -> LiveSession:
        name = session_id(secret)
        with self._lock:
            if name in self._closed:
                raise SessionClosedError(f"session {name} was closed; start a new one with a new secret")
            session = self._live.get(name)
            # Its first request may have come without the group. What that indexed is left behind, not shared.
            if is_secret(group) and (session is None or session.forms is None):
                holding = self._groups.setdefault(session_id(group), Holding(self._engine))
                if session is None or session.holding is not holding:
                    session = LiveSession(holding, self._clock())
            session = self._live[name] = session or LiveSession(Holding(self._engine), self._clock())
            session.last_used = self._clock()
            return session
