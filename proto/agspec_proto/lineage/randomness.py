"""Tells a name that a random generator made from one that a person could have typed.

A doubtful name counts as typed, which costs speed only. A hash of a public name looks random, and cannot be told.
"""

import itertools
import re

_MAX_CHARS = 256
_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-([0-9a-f])[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}", re.IGNORECASE)
_RANDOM_UUID_VERSIONS = "47"  # The others come from a name, or from the time and the machine.
_HEX = re.compile(r"[0-9a-f]{16,}|[0-9A-F]{16,}")
_COMMIT_CHARS = 40  # Data sets name their tasks after commits.
_BASE64 = re.compile(r"(?=([\w+/-]{21}))", re.ASCII)
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")
_MIN_ODDITY = 11  # 99 in 100 random strings have more.


def is_unguessable(name: str) -> bool:
    """It holds a random UUID, 16 random hex digits, or 21 random letters of both cases and digits."""
    name = _UUID.sub(
        lambda uuid: uuid[0].replace("-", "") if uuid[1] in _RANDOM_UUID_VERSIONS else " ", name[:_MAX_CHARS]
    )
    return any(map(_is_random_hex, _HEX.findall(name))) or any(map(_is_random_base64, _BASE64.findall(name)))


def _is_random_hex(run: str) -> bool:
    return len(run) != _COMMIT_CHARS and len(_PIECE.findall(run)) > 2 and _has_no_pattern(run)


def _is_random_base64(run: str) -> bool:
    """Words have vowels, common letters, and few changes of case."""
    pieces, signs = _PIECE.findall(run), sum(not each.isalnum() for each in run)
    vowels = sum(each in "aeiou" for piece in pieces if len(piece) > 1 for each in piece.lower())
    oddity = 2 * (len(pieces) - 1 - 2 * signs + sum(each in "jkqvwxz" for each in run.lower())) - vowels
    has_both_cases = min(sum(map(str.isupper, run)), sum(map(str.islower, run))) > 1
    return oddity >= _MIN_ODDITY and signs < 4 and has_both_cases and _has_no_pattern(run)


def _has_no_pattern(run: str) -> bool:
    """`abcd1234` and `a1b2c3` take few different steps from one character to the next."""
    return len({ord(after) - ord(before) for before, after in itertools.pairwise(run)}) >= 0.4 * min(len(run), 32)
