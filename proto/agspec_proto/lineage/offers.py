"""Keeps idle sessions whose client sends no id, each under the hash of its inputs, for a later request to claim."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from agspec_proto.lineage.inputs import PromptEnd

_MAX_PLAIN_PROMPTS = 2048  # At most this many offers may come from prompts that are not chat messages.


@dataclass(eq=False)
class _Offer:
    secret: str  # This random string names the session, and lets its holder draft from the session's text.
    hashes: set[bytes]
    ends: list[PromptEnd]


class Offers:
    """Holds the latest `limit` offers, thread-safely. A claim withdraws one, so a session has one request at a time."""

    def __init__(self, limit: float = 20_000) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._offers: OrderedDict[_Offer, None] = OrderedDict()
        self._with_ends: OrderedDict[_Offer, None] = OrderedDict()
        self._by_hash: dict[bytes, dict[_Offer, None]] = {}

    def offer(self, secret: str, hashes: Iterable[bytes], ends: Iterable[PromptEnd] = ()) -> None:
        offer = _Offer(secret, set(hashes), list(ends))
        with self._lock:
            self._offers[offer] = None
            for each in offer.hashes:
                self._by_hash.setdefault(each, {})[offer] = None
            if offer.ends:
                self._with_ends[offer] = None
            if len(self._offers) > self._limit:
                self._withdraw(next(iter(self._offers)))
            if len(self._with_ends) > _MAX_PLAIN_PROMPTS:
                self._withdraw(next(iter(self._with_ends)))

    def claim(self, hashes: Iterable[bytes]) -> str:
        """Returns the secret of a session that was offered under the first hash that has one, or an empty string."""
        with self._lock:
            for each in hashes:
                if each in self._by_hash:
                    offer = next(iter(self._by_hash[each]))
                    self._withdraw(offer)
                    return offer.secret
        return ""

    def prompt_ends(self) -> list[PromptEnd]:
        with self._lock:
            return [end for offer in self._with_ends for end in offer.ends]

    def _withdraw(self, offer: _Offer) -> None:
        del self._offers[offer]
        self._with_ends.pop(offer, None)
        for each in offer.hashes:
            del self._by_hash[each][offer]
            if not self._by_hash[each]:
                del self._by_hash[each]
