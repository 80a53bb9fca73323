"""Tells from a shell command whether its output is a file's text, or its changes."""

import re
import shlex
from collections.abc import Collection

_LINE_RANGES = re.compile(r"(\d+(,(\d+|\$|\+\d+))?p;?\s*)+")
_COUNT = re.compile(r"-n|-n?\+?\d+|\+?\d+|--lines=\+?\d+")
_GIT = re.compile(r"\bgit(?: +(?:-[Cc] +\S+|--\S+))* +([\w-]+)([^;&|>\n]*)")
_GIT_HISTORY = {"show", "log", "stash", "format-patch", "diff-tree", "range-diff", "whatchanged", "reflog"}
_MAX_COMMAND_CHARS = 1000


def viewed_path(command: str) -> str | None:
    """Returns the file whose lines `command` prints unchanged, as `cd src && cat a.py | head -40` does.

    Numbered views (`cat -n`, `nl`) give None, since they are recognised later by their line numbers.
    """
    if len(command) > _MAX_COMMAND_CHARS:
        return None  # So long a command is a script, which would be slow to split.
    lexer = shlex.shlex(command.replace("2>/dev/null", "").replace("2>&1", ""), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:
        return None
    while len(words) > 3 and words[0] == "cd" and words[2] in ("&&", ";"):
        words = words[3:]

    stages: list[list[str]] = [[]]
    for word in words:
        if word == "|":
            stages.append([])
        else:
            stages[-1].append(word)
    paths, *later = map(_operands, stages)
    later_stages_only_select = all(operands == [] for operands in later)
    return paths[0] if paths and len(paths) == 1 and later_stages_only_select else None


def diffs_working_tree(command: str, paths: Collection[str]) -> bool:
    """Returns whether the new side of the diff that `command` printed for `paths` is what is on the disk."""
    # Only the command's end is searched, since a long script may come before the call of git.
    calls = _GIT.findall(command[-_MAX_COMMAND_CHARS:].replace("2>", ">"))
    diffs = [rest.partition(" -- ")[0].split() for name, rest in calls if name == "diff"]

    def has_two_revisions(words: list[str]) -> bool:
        operands = (word.strip("'\"") for word in words if not word.startswith("-"))
        revisions = [word for word in operands if not any(_overlap(word.removeprefix("./"), path) for path in paths)]
        is_range = any(".." in word.replace("../", "") or "^!" in word for word in revisions)
        return is_range or len(revisions) > 1 or not {"-R", "--no-index"}.isdisjoint(words)

    return bool(diffs) and _GIT_HISTORY.isdisjoint(name for name, _ in calls) and not any(map(has_two_revisions, diffs))


def _overlap(word: str, path: str) -> bool:
    """Returns whether an operand of `git diff` names `path` or a folder above it, and so is no revision."""
    return (
        word == "."
        or f"{path}/".startswith(f"{word.rstrip('/')}/")
        or word.endswith(f"/{path}")
        or path.endswith(f"/{word}")
    )


def _operands(stage: list[str]) -> list[str] | None:
    """Returns the files that one stage of a pipeline reads, or None if the stage does more than select lines."""
    match stage:
        case ["cat", *operands]:
            pass
        case ["head" | "tail", *arguments]:
            operands = [word for word in arguments if not _COUNT.fullmatch(word)]
        case ["sed", "-n", script, *operands] if _LINE_RANGES.fullmatch(script):
            pass
        case _:
            return None
    return None if any(word.startswith(tuple("-<>&;(|")) for word in operands) else operands
