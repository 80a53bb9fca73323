"""Cuts a file into pieces at places that its content chooses, so that an edit leaves the other pieces as they were."""

import re
import zlib

_MIN_CHARS, _MAX_CHARS = 512, 8192
_ONE_LINE_IN = 16  # Past _MIN_CHARS, about one line in this many has a hash that ends the piece.
# No tokenizer joins a word to the space after it, so the pieces' tokens are the whole file's.
_BETWEEN_WORDS = re.compile(r"(?<=[A-Za-z0-9,:=]) (?=[A-Za-z])")
_REACH = 2048  # A cut may move on by this many characters to fall between two words.


def split(text: str) -> list[str]:
    """Returns the pieces. Wordless text, such as a table of numbers, is cut between lines, where tokens may differ."""
    cuts = [0]
    end = 0
    for line in text.split("\n"):
        start = end
        end = start + len(line) + 1
        size = start - cuts[-1]
        if size >= _MAX_CHARS or (size >= _MIN_CHARS and zlib.crc32(line.encode()) % _ONE_LINE_IN == 1):
            found = _BETWEEN_WORDS.search(text, start, start + _REACH)
            if found or start + _REACH < len(text):
                cuts.append(found.start() if found else start)
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]
