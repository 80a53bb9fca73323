"""Describes each token's looks, which tell the policy `adaptive` where a copy is likely to break off or resume."""

import functools
import re
import zlib
from collections import defaultdict
from typing import NamedTuple

from agspec_core.text.tokenizer import Tokenizer

# A token's kind is the number of the first group that it matches. `native/policy/token_traits.h` relies on the order.
_KINDS = re.compile(
    r"""
      (\s*(?:\n|(?:\\n)+)\Z)     # 1 only ends a line, also inside a JSON string
    | (.*(?:\n|\\n)\Z)           # 2 ends a line
    | (\s+\Z)                    # 3 indentation
    | (\W*[(\[{<]\Z)             # 4 opens something
    | (\W*["'`]\Z)               # 5 a quote
    | (\W*[,;:)\]}>]\Z)          # 6 closes or separates
    | (\W*\Z)                    # 7 other signs
    | (\s?\d+\Z)                 # 8 a number
    | (\s[a-z])                  # 9 a word
    | (\s[A-Z])                  # 10 a capitalised word
    | ([a-z])                    # 11 the rest of a word
    | ([A-Z])                    # 12 the rest of a word, capitalised
    | (_)                        # 13 the rest of a name
    | (\.)                       # 14 an attribute
    | (.)                        # 15 a sign and a word, or another script
    """,
    re.VERBOSE | re.DOTALL,
)


_WORD = re.compile(r"[\W_]{0,3}([^\W\d_]{2,})")
_CONTRACTION = re.compile(r"'(s|t|re|ve|m|ll|d)")
_PART_OF_ESCAPE = re.compile(r"u[a-f]+|[a-f]{2}")
_MAX_VARIANTS = 12


class TokenTraits(NamedTuple):
    """Each list is indexed by token id."""

    bits: list[int]
    """From the lowest bit, an entry packs the token's kind (4 bits), its length (4), the brackets that it opens (1)
    and closes (2), whether it opens or closes a quote (1), and whether it has a backslash (1).
    """
    variants: list[int]
    """Tokens that spell one word, in another case or after other signs, form a ring. An entry is the ring's next."""
    words: list[int]
    """An entry is a 16-bit hash of the token's letters, and is zero only if the token is no word."""


@functools.lru_cache(maxsize=2)
def token_traits(tokenizer: Tokenizer) -> TokenTraits:
    """Returns the traits of the whole vocabulary, which takes about a second."""
    # Some tokenizers drop the space before a text's first word.
    lead = tokenizer.encode("a")[-1]
    skip = len(tokenizer.decode([lead]))
    pieces = [tokenizer.decode([lead, token])[skip:] for token in range(tokenizer.vocab_size)]
    by_word = defaultdict(list)
    words = [0] * len(pieces)
    for token, piece in enumerate(pieces):
        if word := _WORD.fullmatch(piece):
            by_word[word[1].lower()].append(token)
            if not _PART_OF_ESCAPE.fullmatch(word[1]):
                words[token] = 1 + zlib.crc32(word[1].encode()) % 0xFFFF
    variants = list(range(len(pieces)))
    for ring in (tokens[:_MAX_VARIANTS] for tokens in by_word.values()):  # Low ids are the common ones.
        for token, following in zip(ring, [*ring[1:], ring[0]], strict=True):
            variants[token] = following
    return TokenTraits(list(map(_bits, pieces)), variants, words)


def _bits(piece: str) -> int:
    match = _KINDS.match(piece)
    if not match:
        return 0
    opened = sum(map(piece.count, "([{")) - sum(map(piece.count, ")]}"))
    closed = min(max(-opened, 0), 3)
    quotes = piece.count('"') + piece.count("`") + (0 if _CONTRACTION.fullmatch(piece) else piece.count("'"))
    value_by_first_bit = {
        0: match.lastindex or 0,
        4: min(len(piece), 15),
        8: 1 if opened > 0 else 0,
        9: closed,
        11: quotes % 2,
        12: 1 if "\\" in piece else 0,
    }
    return sum(value << first_bit for first_bit, value in value_by_first_bit.items())
