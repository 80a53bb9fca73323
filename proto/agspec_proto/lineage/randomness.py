"""Tells a name that a random generator made from one that a person could have typed.

Requests with the same id draft from each other's text, so by default only an id that nobody can guess is accepted.
A doubtful name counts as typed, which costs speed only. A hash of a public name looks random, and passes as random.
"""

import itertools
import re
from collections.abc import Callable

_MAX_CHARS = 256
_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-([0-9a-f])[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}", re.IGNORECASE)
_RANDOM_UUID_VERSIONS = "47"  # Other versions come from a name, or from the time and the machine.
_HEX = re.compile(r"[0-9a-f]{16,}|[0-9A-F]{16,}")
_COMMIT_CHARS = 40  # Hex of this length may be a Git commit, after which public data sets name their tasks.
_BASE64 = re.compile(r"(?=([\w+/-]{21}))", re.ASCII)
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")
_MIN_ODDITY = 11  # 99 in 100 random strings score higher.


def is_unguessable(name: str) -> bool:
    """Returns whether `name` holds a random UUID, 16 random hex digits, or 21 random mixed-case letters and digits."""
    name = _UUID.sub(_random_digits, name[:_MAX_CHARS])
    return any(map(_is_random_hex, _HEX.findall(name))) or any(map(_is_random_base64, _BASE64.findall(name)))


def _random_digits(uuid: re.Match[str]) -> str:
    """Returns a random UUID's hex digits, or a space in place of any other UUID."""
    return uuid[0].replace("-", "") if uuid[1] in _RANDOM_UUID_VERSIONS else " "


def _is_random_hex(run: str) -> bool:
    return len(run) != _COMMIT_CHARS and len(_PIECE.findall(run)) > 2 and _has_no_pattern(run)


def _is_random_base64(run: str) -> bool:
    """Returns whether `run` is unlike words, which have vowels, common letters, and few changes of case."""
    pieces = _PIECE.findall(run)
    signs = _count(lambda char: not char.isalnum(), run)
    long_pieces = "".join(piece for piece in pieces if len(piece) > 1)
    vowels = _count(lambda char: char in "aeiou", long_pieces.lower())
    rare_letters = _count(lambda char: char in "jkqvwxz", run.lower())
    oddity = 2 * (len(pieces) - 1 - 2 * signs + rare_letters) - vowels
    has_both_cases = _count(str.isupper, run) > 1 and _count(str.islower, run) > 1
    return oddity >= _MIN_ODDITY and signs < 4 and has_both_cases and _has_no_pattern(run)


def _has_no_pattern(run: str) -> bool:
    """Returns whether the steps between characters vary. `abcd1234` and `a1b2c3` take few different steps."""
    steps = {ord(after) - ord(before) for before, after in itertools.pairwise(run)}
    return len(steps) >= 0.4 * min(len(run), 32)


def _count(is_counted: Callable[[str], bool], text: str) -> int:
    return sum(1 for char in text if is_counted(char))
