"""The one rule for joining a session: a request gets drafts only from text that its sender has shown it may see.

An API key is no such proof, as a gateway gives everyone the same key. A secret, which a client makes for this
purpose, is proof if it is long enough. An id that a client sends for its own purposes must also look random. Without
either, the request must contain all of the session's inputs. Sessions that name the same group share all their text.
"""

import hashlib
from typing import NamedTuple

from agspec_proto.lineage.randomness import is_unguessable
from agspec_proto.tags import is_secret

GROUP_ADVICE = (
    "a group is a random secret of 16 to 256 characters (any such name, with the setting `one-team`), "
    "and each of its requests needs a session too"
)


class Rule(NamedTuple):
    one_team: bool = False
    """If true, the operator lets callers read each other's text, so ids and group names need not look random."""

    def admits_id(self, name: str) -> bool:
        return bool(name) and (self.one_team or is_unguessable(name))

    def admits_group(self, name: str) -> bool:
        return is_secret(name) and self.admits_id(name)


DEFAULT_RULE = Rule()


def salt_hash(cache_salt: str) -> int:
    """Returns a number for the salt, or zero for no salt. No text passes between requests whose numbers differ."""
    digest = hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") if cache_salt else 0
