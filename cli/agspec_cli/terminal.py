"""Prints untrusted text, such as a file's name, with its control codes and bidirectional overrides replaced."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

_CONTROLS = dict.fromkeys(
    [*range(9), *range(11, 32), *range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A)], "\ufffd"
)


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


class Terminal(Console):
    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)

    def render(self, *args: Any, **kwargs: Any) -> Iterable[Segment]:
        for text, style, control in super().render(*args, **kwargs):
            yield Segment(text if control else printable(text), style, control)


def terminal_table(rows: Sequence[Sequence[str]]) -> Table:
    """Returns a table with the first row as its headings."""
    shown = Table(*rows[0])
    for row in rows[1:]:
        shown.add_row(*map(Text, row))
    return shown
