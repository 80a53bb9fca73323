"""The replies from which a request may go on, and so inherit their session."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from agspec_proto.lineage.proofs import PromptEnd

_MAX_PROMPT_ENDS, _MAX_SEEN = 2048, 40_000


def heritage(secret: str, generation: int) -> str:
    """What is offered for a session that the middleware made."""
    return f"{secret}/{generation}" if generation else secret


def heritage_of(offered: str) -> tuple[str, int]:
    secret, _, generation = offered.partition("/")
    return secret, int(generation) if generation.isdecimal() else 0


class Seen:
    """The latest marks. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._marks: OrderedDict[bytes, None] = OrderedDict()

    def add(self, mark: bytes) -> bool:
        """Returns whether it was there."""
        with self._lock:
            was_there = self._marks.pop(mark, False) is None
            self._marks[mark] = None
            if len(self._marks) > _MAX_SEEN:
                self._marks.popitem(last=False)
        return was_there


@dataclass(eq=False)
class _Offer:
    secret: str
    proofs: set[bytes]
    ends: list[PromptEnd]


@dataclass
class _Holders:
    offers: set[_Offer]
    is_contested: bool = False


class Offers:
    """Each offer can be claimed once. A proof that two sessions hold counts for neither. Thread-safe."""

    def __init__(self, limit: float = 20_000) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._offers: OrderedDict[_Offer, None] = OrderedDict()
        self._holders: dict[bytes, _Holders] = {}
        self._with_ends: OrderedDict[_Offer, None] = OrderedDict()

    def offer(self, secret: str, proofs: Iterable[bytes], ends: Iterable[PromptEnd] = ()) -> None:
        offer = _Offer(secret, set(proofs), list(ends))
        with self._lock:
            self._offers[offer] = None
            for proof in offer.proofs:
                holders = self._holders.setdefault(proof, _Holders(set()))
                # It stays so while either is left, or the other's retry would inherit that one.
                holders.is_contested = holders.is_contested or any(each.secret != secret for each in holders.offers)
                holders.offers.add(offer)
            if offer.ends:
                self._with_ends[offer] = None
            while len(self._offers) > self._limit:
                self._withdraw(next(iter(self._offers)))
            while len(self._with_ends) > _MAX_PROMPT_ENDS:
                self._withdraw(next(iter(self._with_ends)))

    def claim(self, proofs: Collection[bytes]) -> tuple[str, set[bytes]]:
        """The session's secret, or an empty one; and the proofs that it was offered under."""
        with self._lock:
            matches = [each for each in map(self._holders.get, proofs) if each and not each.is_contested]
            offers = {offer for holders in matches for offer in holders.offers}
            if len({offer.secret for offer in offers}) != 1:
                return "", set()
            for offer in offers:
                self._withdraw(offer)
            matched = {proof for offer in offers for proof in offer.proofs.intersection(proofs)}
            return offers.pop().secret, matched

    def prompt_ends(self) -> list[PromptEnd]:
        with self._lock:
            return [end for offer in self._with_ends for end in offer.ends]

    def _withdraw(self, offer: _Offer) -> None:
        del self._offers[offer]
        self._with_ends.pop(offer, None)
        for proof in offer.proofs:
            self._holders[proof].offers.remove(offer)
            if not self._holders[proof].offers:
                del self._holders[proof]
