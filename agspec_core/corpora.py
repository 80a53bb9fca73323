"""Turns a session's files and tool outputs into indexed documents."""

from collections.abc import Sequence
from enum import IntEnum

from agspec_core import _native
from agspec_core.forms import Form, render
from agspec_core.tokenizer import Tokenizer, digest
from agspec_core.views import files_in


class Corpus(IntEnum):
    """Where a draft came from. The values are those of `Corpus` in engine.proto."""

    NONE = 0
    SESSION = 1
    WORKSPACE = 2
    GLOBAL = 3


class Corpora:
    """Feeds one session's index. One thread at a time may add text, while any number draft."""

    def __init__(self, index: _native.Session, tokenizer: Tokenizer) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._files: dict[str, int] = {}  # Path to its place in the order of opening.
        self._version = 0
        self._documents: dict[bytes, int] = {}  # By digest of the rendered text.
        self._owners: dict[int, int] = {}  # Document to the earliest file with that text.
        self._outputs: set[bytes] = set()

    def add_file(self, path: str, text: str, forms: Sequence[Form]) -> None:
        """Index a file or a part of one. It wins ties against earlier text for the same path."""
        file = self._files.setdefault(path, len(self._files))
        self._version += 1
        for form in forms:
            rendered = render(text, form)
            key = digest(rendered)
            document = self._documents.get(key)
            if document is None:
                document = self._index.add_file(self._tokenizer.encode(rendered), form, file, self._version)
                self._documents[key] = document
            elif file <= self._owners[document]:
                self._index.set_version(document, file, self._version)
            else:
                continue
            self._owners[document] = file

    def add_tool_output(self, text: str, forms: Sequence[Form], command: str = "") -> None:
        """Index the files that an output shows in the workspace, and any other output in the session corpus."""
        files = files_in(text, command)
        for file in files:
            self.add_file(file.path, file.text, forms)
        # Of a numbered view, the model will write the text but not the numbers.
        if 2 * sum(len(file.text) for file in files) > len(text):
            return
        for form in forms:
            rendered = render(text, form)
            if (key := digest(rendered)) not in self._outputs:
                self._outputs.add(key)
                self._index.add_tool_output(self._tokenizer.encode(rendered), form)
