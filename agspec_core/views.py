"""Recover a file's text from a tool's numbered view of it."""

import re

# `cat -n` and `nl` put a tab after the number, `grep -n` a colon, and its context lines a dash.
_NUMBERED_LINE = re.compile(r" *(\d{1,9})(?:[\t:-]|$)(.*)", re.DOTALL)
_MIN_LINES = 3


def numbered_views(output: str) -> list[str]:
    """Each run of consecutively numbered lines in `output`, without its numbers."""
    runs: list[list[str]] = []
    expected = None
    for line in output.split("\n"):
        match = _NUMBERED_LINE.match(line)
        if not match:
            expected = None
            continue
        if int(match[1]) != expected:
            runs.append([])
        runs[-1].append(match[2])
        expected = int(match[1]) + 1
    return ["\n".join(run) + "\n" for run in runs if len(run) >= _MIN_LINES and any(run)]
