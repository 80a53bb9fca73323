"""Turns a file's bytes into text."""

from typing import NamedTuple

NOT_UNICODE = "not UTF-8 or UTF-16 text with a BOM; save it as UTF-8"


class Decoded(NamedTuple):
    text: str
    """With CRLF as LF."""
    is_unicode: bool
    """False: its encoding is a guess."""


def decode(data: bytes) -> Decoded:
    """By its BOM, or else as UTF-8 if it is valid as that."""
    from bs4.dammit import UnicodeDammit  # Most runs read no file.

    found = UnicodeDammit(data, user_encodings=["utf-8"])
    text = (found.unicode_markup or "").replace("\r\r\n", "\n").replace("\r\n", "\n")
    is_utf = not data or (found.original_encoding or "").startswith("utf")
    return Decoded(text, is_utf and "\0" not in text[:2])  # UTF-16 without a BOM may be valid UTF-8.
