"""Takes a tool's output out of what it was wrapped in: JSON strings, colour codes and CRLF."""

import re
from collections import defaultdict
from collections.abc import Iterator

# The branches match a terminal's codes for colours and cursor moves, and then those for links and titles.
_ESCAPE_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([0-9A-B])")
_LINE_END = re.compile(r"\r{1,2}\n")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"}
_BETWEEN_QUOTES = {quote: re.compile(rf"(?:[^{quote}\\]+|\\.)+") for quote in "\"'"}
_OPENS_REPR = re.compile(r"""(?:[^"]*[=:(\[,{] ?b?)?'""")
_JSON_START = re.compile(r"""\s*(?:[{\[]\s*[{\["']|")""")
_MEMBER = re.compile(r"""(?:"(\w{1,40})":\s{0,9})?"([^"\\\n]*(?:\\.[^"\\\n]*)*)"?(\s{0,9}:)?""")
_MIN_NEWLINES = 2
_MIN_CHARS = 60
_MIN_LIST_LINES = 5


def plain(output: str) -> str:
    output = _ESCAPE_CODE.sub("", output) if "\x1b" in output else output
    return _LINE_END.sub("\n", output) if "\r" in output else output


def is_json(text: str) -> bool:
    """Returns whether the text starts like JSON. Only the start counts, as the text may be cut short."""
    return bool(_JSON_START.match(text))


def texts_inside(text: str) -> Iterator[str]:
    """Yields each text of several lines that is quoted in `text`, one level down. Its quotes may have been cut off."""
    for line in text.split("\n") if "\\n" in text else ():
        if line.count("\\n") >= _MIN_NEWLINES:
            opening = _OPENS_REPR.match(line[: min(line.index("\\n"), 400)])
            is_repr = opening and ('\\"' not in line or line.startswith(("{'", "['", "'")))
            for piece in _BETWEEN_QUOTES["'" if is_repr else '"'].findall(line):
                if len(piece) >= _MIN_CHARS and piece.count("\\n") >= _MIN_NEWLINES:
                    yield unescaped(piece)
    if is_json(text):
        yield from _listed_lines(text)


def _listed_lines(text: str) -> Iterator[str]:
    """Yields a text that JSON gives as a list of its lines, or as one key of a list of objects."""
    by_key = defaultdict(list)
    for key, value, colon in _MEMBER.findall(text):
        if colon:
            continue
        line = unescaped(value).removesuffix("\n")
        if "\n" not in line:
            by_key[key].append(line)
    lines = max(by_key.values(), key=lambda values: sum(value.count(" ") for value in values), default=[])
    if len(lines) >= _MIN_LIST_LINES and sum(value.count(" ") for value in lines) >= len(lines):
        yield "".join(f"{line}\n" for line in lines)


def unescaped(piece: str) -> str:
    def character(match: re.Match[str]) -> str:
        return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPED.get(match[1], match[1])

    # JSON escapes some characters as a surrogate pair, and truncated output may have only one half.
    return _ESCAPE.sub(character, piece).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
