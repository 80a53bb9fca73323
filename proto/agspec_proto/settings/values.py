"""The kinds of value that a setting can have, and how each is read from text."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import urlsplit

T = TypeVar("T", covariant=True)

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", re.IGNORECASE)
SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "off"), False),
}


@dataclass(frozen=True)
class Kind(Generic[T]):
    name: str
    """`--help` and the manual show this name in place of a value."""
    parse: Callable[[str], T]
    """The parser raises ValueError or KeyError for text that is not valid."""
    expected: str = ""
    """This phrase follows "must be" in an error message."""


def choice(*words: str) -> Kind[str]:
    return Kind("|".join(words), dict(zip(words, words, strict=True)).__getitem__, " or ".join(words))


def whole_number(low: int, high: float = math.inf) -> Kind[int]:
    return Kind("N", lambda text: int(_within(int(text), low, high)), f"a whole number {_span(low, high)}")


def number(low: float, high: float = math.inf) -> Kind[float]:
    return Kind("NUMBER", lambda text: _within(float(text), low, high), f"a number {_span(low, high)}")


def _span(low: float, high: float) -> str:
    return f"from {low:g}" + (f" to {high:g}" if high < math.inf else "")


def _within(value: float, low: float, high: float) -> float:
    if not low <= value <= high:
        raise ValueError
    return value


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match or float(match[1]) == 0:
        raise ValueError
    power = " KMGT".index((match[2] or " ").upper())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _cost(text: str) -> str:
    if text not in ("light", "loaded"):
        _within(float(text), 0, 1)
    return text


def _url(text: str) -> str:
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError
    return text.strip()


URL = Kind("URL", _url, "a URL that starts with http:// or https://")
TEXT = Kind("TEXT", str)
ADDRESS = Kind("HOST:PORT", str)
PATH = Kind("PATH", Path)
PATHS = Kind("FOLDER", lambda text: tuple(Path(each) for each in text.split(os.pathsep) if each))
SWITCH = Kind("on|off", lambda text: SWITCH_WORDS[text.strip().lower()], "1 or 0")
SIZE = Kind("SIZE", _size, "a number above 0 with a unit, such as 512MiB")
COST = Kind("light|loaded|NUMBER", _cost, "light, loaded, or a number from 0 to 1")
