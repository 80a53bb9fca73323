"""Follows conversations that have no session id, for all the API server's processes."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

from agspec_proto.lineage.offers import Offers, Seen, heritage_of
from agspec_proto.tags import session_id
from agspec_sidecar.store.sessions import Sessions

_MAX_MARKS = 40_000


class Lineage:
    """A conversation that cannot prove itself starts a session at every call. This frees the one that it left."""

    def __init__(self, sessions: Sessions) -> None:
        self.offers = Offers()
        self.ids = Seen()
        self._sessions = sessions
        self._lock = threading.Lock()
        self._marked: OrderedDict[bytes, str] = OrderedDict()  # To a session's name.

    def claim(
        self, proofs: Sequence[bytes], marks: Sequence[bytes], earlier_marks: Sequence[bytes], new_secret: str
    ) -> tuple[str, set[bytes]]:
        secret, matched = self.offers.claim(proofs)
        name = session_id(heritage_of(secret)[0] or new_secret)
        if secret:
            self._sessions.reinstate(name)
        with self._lock:
            earlier = [mark for mark in earlier_marks if not secret or self._marked.get(mark) == name]
            left = {self._marked.pop(mark, name) for mark in earlier} - {name}
            # Rollouts share their task, so a session that has proved itself is marked only by its last turn.
            for mark in marks[:1] if secret else marks:
                self._marked[mark] = name
            while len(self._marked) > _MAX_MARKS:
                self._marked.popitem(last=False)
        for each in left:
            self._sessions.abandon(each)
        return secret, matched
