"""Turns a session's files and tool outputs into indexed documents."""

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

from agspec_core import _native
from agspec_core.corpora.workspace import Workspace
from agspec_core.text import diffs
from agspec_core.text.forms import Form
from agspec_core.text.shell import diffs_working_tree
from agspec_core.text.tokenizer import Tokenizer, digest
from agspec_core.text.views import File, shown_in
from agspec_proto.files.screening import reason_to_skip


class Corpus(IntEnum):
    """A draft comes from the session's prompts, outputs and replies, its opened files, the operator's fixed text, or
    all sessions' replies. The values are those of `Corpus` in engine.proto.
    """

    NONE = 0
    SESSION = 1
    WORKSPACE = 2
    GLOBAL = 3
    SHARED = 4


class Indexer:
    """Feeds one session's index. One thread at a time may add text, while any number draft.

    `skipped` counts the files that are left out, by reason. A form is a way to write a file, such as JSON-escaped or
    with a diff's prefixes, and files are indexed in all the `forms` named so far.
    """

    def __init__(self, index: _native.LiveIndex, tokenizer: Tokenizer, skipped: Counter[str] | None = None) -> None:
        self.workspace = Workspace(index, tokenizer)
        self._tokenizer = tokenizer
        self._skipped: Counter[str] = Counter() if skipped is None else skipped
        self._outputs: set[bytes] = set()

    def add_file(self, path: str, text: str, forms: Sequence[Form] = (), *, replaces: bool = False) -> None:
        """Indexes a file or a part of one. The path's earlier text loses ties, or is dropped if `replaces`."""
        self.workspace.forms.update(forms)
        if reason := reason_to_skip(path, text):
            self._skipped[reason] += 1
        else:
            self.workspace.add(path, text, replaces=replaces)

    def delete_file(self, path: str) -> None:
        self.workspace.delete(path)

    def move_to(self, index: _native.LiveIndex) -> None:
        """Switches to an index from which `LiveIndex.shed` dropped old text, so repeated outputs are indexed again."""
        self.workspace.index = index
        self._outputs.clear()

    def add_tool_output(self, text: str, forms: Sequence[Form], command: str = "", path: str = "") -> list[File]:
        """Returns the files that an output shows. They go to the workspace, and other output to the session corpus."""
        self.workspace.forms.update(forms)
        files = []
        for shown in shown_in(text, command, path):
            for file in shown.files:
                self.add_file(file.path, file.text)
            files += shown.files
            if shown.other:
                self._add_other(shown.other, command)
        return files

    def _add_other(self, text: str, command: str) -> None:
        changes = diffs.changes_in(text)
        is_applied = bool(changes) and _is_applied(changes, text, command)
        for change in changes:
            if is_applied:
                self._add_change(change)
            elif change.path and not reason_to_skip(change.path, ""):
                self.add_file("", "".join(hunk.new for hunk in change.hunks))
        if reason := reason_to_skip("", text):
            self._skipped[reason] += 1
        elif not any(reason_to_skip(change.path or change.old_path or "", "") for change in changes):
            self._add_output(text)

    def _add_output(self, text: str) -> None:
        key = digest(text)
        if key not in self._outputs:
            self._outputs.add(key)
            self.workspace.index.add_tool_output(self._tokenizer.encode(text), Form.RAW)

    def _add_change(self, change: diffs.Change) -> None:
        old_path = self.workspace.known_as(change.old_path) if change.old_path else None
        held = self.workspace.text_of(old_path) if old_path else ""
        updated = diffs.apply(held, change) if held and change.path else None
        if old_path and change.path != change.old_path and (change.path is None or updated is not None):
            self.delete_file(old_path)
        if change.path is None:
            return
        path = old_path if old_path and change.path == change.old_path else self.workspace.known_as(change.path)
        if updated is not None:
            if updated != held or path != old_path:
                self.add_file(path, updated, replaces=True)
        elif change.hunks:
            self.add_file(path, "".join(hunk.new for hunk in change.hunks))


def _is_applied(changes: Sequence[diffs.Change], text: str, command: str) -> bool:
    """Returns whether a diff shows the files as they are now, and not another branch, a history or a proposal."""
    paths = {change.path or change.old_path or "" for change in changes}
    if len(paths) < len(changes):
        return False
    # An editing tool reports what it did without a command, and without git's headers.
    return diffs_working_tree(command, paths) if command else "diff --git " not in text
