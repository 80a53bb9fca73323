"""The sidecar's live sessions, from their first mention to their close or expiry."""

import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog

from agspec_core import _native
from agspec_core.corpora.workspace import member_bit
from agspec_core.text.forms import Form
from agspec_proto.lineage.joining import DEFAULT_RULE, GROUP_ADVICE, Rule, salt_hash
from agspec_proto.settings import Settings
from agspec_proto.tags import is_secret, session_id
from agspec_sidecar.store.limits import LimitError, Limits
from agspec_sidecar.store.memory import Memory
from agspec_sidecar.store.text_store import BYTES_PER_TOKEN, TextStore

_REMEMBERED_CLOSES = 100_000
_QUIET_DIVISOR = 12  # A session is quiet once it has been unused for the idle limit divided by this number.

log = structlog.get_logger()


class SessionClosedError(Exception):
    pass


class Key(NamedTuple):
    """A message names its session by a secret and a cache salt."""

    secret: str
    cache_salt: str | None = None
    """An empty salt means that the request has none. None comes from an adapter that cannot know the salt."""

    @property
    def is_from_adapter(self) -> bool:
        return self.cache_salt is None


class Admission(NamedTuple):
    """An admitted request drafts from `live_index`, and sees the files of the group member with `member_bit`."""

    live_index: _native.LiveIndex
    member_bit: int
    prompt_len: int
    """Only this many tokens, from the end of the prompt, fit in the index."""
    usage: _native.Usage | None


@dataclass(eq=False)
class Session:
    name: str
    secret_id: str
    """The secret's hash is also the session's `name`, unless the secret was first used with another salt."""
    store: TextStore
    last_used: float
    is_open: bool = False
    """The flag is set once an adapter opens the session. Model requests create sessions but do not open them."""
    salt_hash: int | None = None
    """The first message with a known cache salt fixes the hash, which is None until then. Zero means no salt."""
    group: str = ""
    member: int = 0
    epoch: int = 0
    """The store had this epoch when the session was last opened."""
    used_epoch: int = 0
    """The store had this epoch when the session was last used."""
    forms: tuple[Form, ...] = (Form.RAW,)
    """The session's files are indexed in each of these forms."""
    tool_parser: str = ""
    has_refused: bool = False
    events: int = 0
    requests: int = 0
    usage: _native.Usage = field(default_factory=_native.Usage)


@dataclass
class Counts:
    requests: int = 0
    untagged_requests: int = 0
    refused_events: int = 0
    skipped_files: Counter[str] = field(default_factory=Counter)
    evictions: Counter[str] = field(default_factory=Counter)
    ignored_groups: Counter[str] = field(default_factory=Counter)


class _GroupKey(NamedTuple):
    """A group has a store for each cache salt, so that no text passes between salts."""

    group: str
    salt_hash: int


class Sessions:
    """Finds sessions by their secrets, and keeps only the secrets' hashes. Any thread may call it."""

    def __init__(
        self,
        index_kind: _native.IndexKind,
        clock: Callable[[], float] = time.monotonic,
        limits: Limits | None = None,
        rule: Rule = DEFAULT_RULE,
    ) -> None:
        self._rule = rule
        self.limits = limits or Limits.of(Settings())
        self.counts = Counts()
        self.memory = Memory(self.limits, self.stores, self._evict)
        self.on_end: Callable[[Session], None] = lambda session: None
        self.clock = clock
        self._index_kind = index_kind
        self._lock = threading.Lock()
        self._live: OrderedDict[str, Session] = OrderedDict()  # The least recently used session comes first.
        self._names: dict[str, set[str]] = {}  # Each `secret_id` has a session name for each of its salts.
        self._groups: weakref.WeakValueDictionary[_GroupKey, TextStore] = weakref.WeakValueDictionary()
        self._closed: OrderedDict[str, None] = OrderedDict()
        # Each session name maps its senders' `recall` callbacks to the epoch in which they sent their text.
        self._senders: dict[str, dict[Callable[[], object], int]] = {}

    def open(self, key: Key, group: str = "", forms: Collection[Form] = ()) -> bool:
        """Returns whether the session needs its text: it is new, has lost its files, or needs more forms of them."""
        session = self._get_or_create(key, group)
        indexed_forms = set(session.forms if session.epoch == session.store.epoch else ())
        session.epoch = session.store.epoch
        session.forms = tuple(sorted({*session.forms, *forms}))
        if not session.is_open:
            session.is_open = True
            log.info("session_opened", session=session.name, forms=[form.name.lower() for form in session.forms])
        return not indexed_forms.issuperset(session.forms)

    def find(self, key: Key) -> Session | None:
        with self._lock:
            session = self._live.get(self._name_of(key))
            return self._touch(session) if session else None

    def peek(self, secret: str) -> Session | None:
        """Returns the secret's session without marking it as used."""
        return self._live.get(session_id(secret))

    def add_sender(self, session: Session, recall: Callable[[], object]) -> None:
        """`recall` is called once, when the session is used after it has lost what this sender gave it."""
        with self._lock:
            self._senders.setdefault(session.name, {}).setdefault(recall, session.store.epoch)

    def remove_sender(self, name: str, recall: Callable[[], object]) -> None:
        with self._lock:
            self._senders.get(name, {}).pop(recall, None)
            if not self._senders.get(name):
                self._senders.pop(name, None)

    def admit_request(
        self, key: Key, group: str, prompt_len: int, *, is_first_call: bool = False, is_counted: bool = True
    ) -> Admission:
        """Returns a place in the session's index. A request without a session gets an index that ends with it."""
        self.memory.make_room()
        room = self.memory.session_bytes
        has_secret = is_secret(key.secret)
        try:
            session = self._get_or_create(key, group) if has_secret else None
        except (SessionClosedError, LimitError):
            session = None
        if is_counted:
            with self._lock:
                self.counts.requests += 1
                if not (has_secret or is_first_call):
                    self.counts.untagged_requests += 1
        if group:
            if not is_secret(group):
                self._ignore_group("malformed")
            elif not self._rule.admits_group(group):
                self._ignore_group("typed")  # The group's name is not random enough to be a secret.
            elif not has_secret:
                self._ignore_group("no secret")
        if session:
            session.requests += 1
            if session.requests > 1 or session.group:
                session.store.is_lasting = True
            self.keep_within_room(session.store)
            room -= session.store.workspace_bytes
        # A prompt takes half of what the files leave, so that there is room to grow.
        fitting_len = min(prompt_len, max(room // 2 // BYTES_PER_TOKEN, _native.MAX_MATCH))
        index = session.store.index if session else _native.LiveIndex(self._index_kind)
        index.salt_hash = salt_hash(key.cache_salt or "")
        if session:
            return Admission(index, member_bit(session.member), fitting_len, session.usage)
        return Admission(index, member_bit(0), fitting_len, usage=None)

    def keep_within_room(self, store: TextStore) -> None:
        room = self.memory.session_bytes
        if store.bytes - store.pending_chars > room and store.shed(room):
            self.counts.evictions["session size"] += 1

    def close(self, secret: str) -> None:
        name = session_id(secret)
        with self._lock:
            self._closed[name] = None
            if len(self._closed) > _REMEMBERED_CLOSES:
                self._closed.popitem(last=False)
            ended = [self._remove(each) for each in list(self._names.get(name, ()))]
        for session in ended:
            self.on_end(session)
            log.info("session_closed", session=session.name, indexed_tokens=session.store.token_count)

    def expire_idle(self) -> None:
        """Unlike a closed session, an expired one may be opened again."""
        oldest = self.clock() - self.limits.idle_s
        with self._lock:
            names = [name for name, each in self._live.items() if each.last_used < oldest and not each.store.is_busy]
            expired = [self._remove(name) for name in names]  # The list delays freeing them until after the lock.
        for session in expired:
            self._expired(session, "idle")

    def all(self) -> list[Session]:
        with self._lock:
            return list(self._live.values())

    def is_live(self, session: Session) -> bool:
        return self._live.get(session.name) is session

    def stores(self) -> set[TextStore]:
        return {session.store for session in self.all()}

    def _ignore_group(self, reason: str) -> None:
        self.counts.ignored_groups[reason] += 1
        if self.counts.ignored_groups[reason] == 1:
            log.warning("group_ignored", reason=reason, advice=GROUP_ADVICE)

    def _remove(self, name: str) -> Session:
        session = self._live.pop(name)
        self._names[session.secret_id].remove(name)
        if not self._names[session.secret_id]:
            del self._names[session.secret_id]
        return session

    def _evict(self, store: TextStore) -> None:
        """An evicted store's sessions stay open, so that their adapters do not send everything again."""
        if store.evict():
            self.counts.evictions["memory"] += 1

    def _expired(self, session: Session, reason: str) -> None:
        self.on_end(session)
        self.counts.evictions[reason] += 1
        log.info("session_expired", session=session.name, reason=reason)

    def _touch(self, session: Session) -> Session:
        """Marks the session as used, and recalls senders whose text it has lost. The caller holds the lock."""
        session.last_used = self.clock()
        session.store.last_used = time.monotonic()
        session.used_epoch = session.store.epoch
        self._live.move_to_end(session.name)
        senders = self._senders.get(session.name, {})
        for recall in [recall for recall, epoch in senders.items() if epoch != session.store.epoch]:
            del senders[recall]
            recall()
        return session

    def _name_of(self, key: Key) -> str:
        """Returns the name of the key's session. The caller holds the lock.

        A secret's session belongs to the salt of its first request. With any other salt, the secret names another
        session, which keeps its name even after the first session has ended.
        """
        name = session_id(key.secret)
        if key.cache_salt is None:
            return name
        key_salt_hash = salt_hash(key.cache_salt)
        salted_name = session_id(f"{name} {key_salt_hash}")
        first = self._live.get(name)
        first_has_other_salt = first is not None and first.salt_hash not in (None, key_salt_hash)
        return salted_name if first_has_other_salt or salted_name in self._live else name

    def _get_or_create(self, key: Key, group: str) -> Session:
        with self._lock:
            name = self._name_of(key)
            session = self._live.get(name)
            if session_id(key.secret) in self._closed:
                raise SessionClosedError(f"session {name} was closed; start a new one with a new secret")
            if session is None:
                if len(self._live) >= self.limits.sessions:
                    self._end_one_session()
                session = Session(name, session_id(key.secret), self._new_store(), last_used=0)
                self._live[name] = session
                self._names.setdefault(session.secret_id, set()).add(name)
            # A session's first request may have come without the group. Its text is left behind, not shared.
            if group and not session.is_open and self._rule.admits_group(group):
                session.group = session_id(group)
            if session.salt_hash is None and key.cache_salt is not None:
                session.salt_hash = salt_hash(key.cache_salt)
                if session.salt_hash and session.group and session.events:
                    self._empty_group(session)
            if session.group:
                store = self._groups.setdefault(_GroupKey(session.group, session.salt_hash or 0), self._new_store())
                if store is not session.store:
                    session.store = store
                    session.member = next(store.members)
            if key.is_from_adapter:
                session.store.is_lasting = True
            return self._touch(session)

    def _new_store(self) -> TextStore:
        return TextStore(self._index_kind, self.counts.skipped_files)

    def _empty_group(self, leaver: Session) -> None:
        """Gives the group's members without a salt an empty store, after which they all send their text again.

        Until the salt of `leaver` was known, its adapter's text went to the store of those members, who must not
        draft from it. The caller holds the lock.
        """
        old = leaver.store
        new = self._new_store()
        self._groups[_GroupKey(leaver.group, salt_hash=0)] = new
        for each in self._live.values():
            if each.store is old:
                each.store = new
                each.member = next(new.members)

    def _end_one_session(self) -> None:
        """Ends a session that was used once, or else a quiet one. The caller holds the lock.

        Clients without an adapter never close their sessions, which would otherwise fill the table.
        """
        used_once = (each for each in self._live.values() if not (each.store.is_lasting or each.store.is_busy))
        leaver = next(used_once, None)
        if leaver is None:
            leaver = next(iter(self._live.values()))
            if leaver.last_used > self.clock() - self.limits.idle_s / _QUIET_DIVISOR:
                raise LimitError(f"the sidecar has its limit of {self.limits.sessions} sessions; raise --max-sessions")
        self._expired(self._remove(leaver.name), "session count")
