"""Tracks the text that a session holds of each file. An edit costs what it changed, and outdated text is freed.

Sessions that share one index are the members of a group. A form is a spelling of a text, such as raw or JSON-escaped.
"""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from agspec_core import _native
from agspec_core.text import pieces
from agspec_core.text.forms import Form, render
from agspec_core.text.tokenizer import Tokenizer, digest

_MAX_VIEWS = 32  # One file keeps at most this many views.
_COVERED = 0.8  # A view with this fraction of an earlier one's lines is a later version of it.
_MAX_DEPTH = 16  # Two names of one file are matched by at most this many folders.


@dataclass(eq=False)
class _Document:
    """A document is one form of one text in the index. Files with equal text share a document."""

    key: Hashable
    number: int
    form: Form
    owner: int
    """The owner is the `order` of the earliest opened file that has this text."""
    tokens: "dict[int, array[int]]"
    """Each piece's tokens are kept by the piece's hash, so that the next version need not tokenize them again."""
    version: int = 0
    views: "set[View]" = field(default_factory=set)


@dataclass(eq=False)
class View:
    """A view is a whole file, or the part of one that a tool showed."""

    path: str
    text: str
    is_edited: bool  # The agent's edit made this text, so drafts prefer it to older copies in prompts.
    member: int
    documents: list[_Document] = field(default_factory=list)


@dataclass
class _File:
    order: int
    """A file that was opened earlier has a lower number."""
    views: dict[bytes, View] = field(default_factory=dict)
    """The views are keyed by their text's digest, and the oldest comes first."""


class _SharedText(NamedTuple):
    """Views with equal text hold one string between them."""

    text: str
    view_count: int


@dataclass
class _Tree:
    """A tree holds the files as one member of a group sees them."""

    files: dict[str, _File] = field(default_factory=dict)
    by_ending: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


def member_bit(member: int) -> int:
    return 1 << member % 64


class Workspace:
    """A group's members each have their own files, and share equal text. Only one thread at a time may use this."""

    def __init__(self, index: _native.LiveIndex, tokenizer: Tokenizer) -> None:
        self.index = index
        self.member = 0
        """The next calls are about this member's files."""
        self.forms = {Form.RAW}
        """Files that are added from now on are indexed in these forms."""
        self.views: dict[View, bytes] = {}
        """Each view maps to its text's digest, and the oldest comes first."""
        self.held_bytes = 0
        """Texts and cached tokens take this much memory outside the index."""
        self._tokenizer = tokenizer
        self._trees: defaultdict[int, _Tree] = defaultdict(_Tree)
        self._texts: dict[bytes, _SharedText] = {}  # The key is the text's digest.
        self._documents: dict[Hashable, _Document] = {}
        self._clock = itertools.count(1)

    @property
    def _files(self) -> dict[str, _File]:
        return self._trees[self.member].files

    def add(self, path: str, text: str, *, replaces: bool) -> None:
        """Indexes a view. With `replaces` it is the whole file after an edit. `path` is empty if it is unknown."""
        version = next(self._clock)
        key = digest(text)
        if path not in self._files:
            self._files[path] = _File(version)
            for ending in _endings(path):
                self._trees[self.member].by_ending[ending].add(path)
        file = self._files[path]
        view = View(path, text, is_edited=replaces and bool(path), member=self.member)
        outdated = list(file.views.values()) if view.is_edited else _outdated_by(view, key, file.views)
        if key in file.views and file.views[key].is_edited:
            view.is_edited = True
        released = [document for old in outdated for document in self._forget(old)]
        for other in file.views.values():
            if path and other.is_edited:
                # The new view may be newer than an earlier edit, so that edit no longer overrules other copies.
                other.is_edited = False
                for document in other.documents:
                    self._rank(document, version - 1)
        try:
            self._index_view(view, key, file.order, version, released)
        finally:
            file.views[key] = view
            self.views[view] = key
            self._count(view, key, 1)
            self._free(released)

    def delete(self, path: str) -> None:
        if path in self._files:
            for view in list(self._files[path].views.values()):
                self._drop(view)

    def keep_latest(self, fraction: float) -> None:
        """Drops the oldest views until `fraction` of the text is left. The newest view always stays."""
        excess = (1 - fraction) * sum(len(view.text) for view in self.views)
        for view in list(self.views)[:-1]:
            if excess > 0:
                excess -= len(view.text)
                self._drop(view)
        self.index.compact()

    def _drop(self, view: View) -> None:
        self._free(self._forget(view))
        tree = self._trees[view.member]
        if not tree.files[view.path].views:
            del tree.files[view.path]
            for ending in _endings(view.path):
                tree.by_ending[ending].remove(view.path)
                if not tree.by_ending[ending]:
                    del tree.by_ending[ending]

    def text_of(self, path: str) -> str:
        """Returns the text that diffs apply to: the file's latest version, or the largest part seen of it."""
        if path not in self._files:
            return ""
        views = self._files[path].views.values()
        return max((view.text for view in reversed(views)), key=len, default="")

    def known_as(self, path: str) -> str:
        """Returns the name under which a file is held, or `path` unless exactly one other name fits.

        A diff names files from the top of the repository, and a viewer may have named them otherwise.
        """
        longer = self._trees[self.member].by_ending.get(path, ())
        shorter = [each for each in _endings(path) if each in self._files]
        return next(iter(longer or shorter)) if len(longer) + len(shorter) == 1 and path not in self._files else path

    def _index_view(self, view: View, key: bytes, order: int, version: int, released: list[_Document]) -> None:
        parts = pieces.split(view.text)
        wanted: dict[Hashable, Form] = {}
        for form in sorted(self.forms):  # Two forms of a short text may be equal, and then share one document.
            wanted.setdefault((key, form) if len(parts) > 1 else digest(render(view.text, form)), form)
        # An old version that no file has any more hands its place, and its unchanged pieces, to the new one.
        spare = {each.form: each for each in released if not each.views and each.key not in wanted}
        for name, form in wanted.items():
            document = self._documents.get(name)
            if document is None:
                document = self._index_document(name, form, parts, order, spare.pop(form, None))
                self._documents[name] = document
            document.views.add(view)
            view.documents.append(document)
            is_first = order <= document.owner or len(document.views) == 1
            if is_first:
                document.owner = order
            self._rank(document, version if is_first else document.version)

    def _rank(self, document: _Document, version: int) -> None:
        document.version = version
        holders = sum({member_bit(view.member) for view in document.views})
        editors = sum({member_bit(view.member) for view in document.views if view.is_edited})
        self.index.set_version(document.number, document.owner, version, holders, editors)

    def _count(self, view: View, key: bytes, change: int) -> None:
        """Adds `change` to the number of views with this text. The text's memory counts once while any view has it."""
        shared = self._texts.pop(key, _SharedText(view.text, 0))
        view.text = shared.text
        view_count = shared.view_count + change
        if view_count:
            self._texts[key] = _SharedText(shared.text, view_count)
        if shared.view_count == 0:
            self.held_bytes += len(shared.text)
        elif view_count == 0:
            self.held_bytes -= len(shared.text)

    def _index_document(
        self, key: Hashable, form: Form, parts: list[str], order: int, old: _Document | None
    ) -> _Document:
        tokens = array("I")
        cuts = []
        by_piece = {}
        for number, part in enumerate(parts):
            is_first = number == 0
            is_last = number == len(parts) - 1
            name = hash((part, is_first, is_last))
            encoded = old.tokens.get(name) if old else None
            if encoded is None:
                rendered = render(part, form, starts_line=is_first, is_last=is_last)
                encoded = self._tokenizer.encode(rendered)
            by_piece[name] = encoded
            tokens += encoded
            cuts.append(len(tokens))
        place = self.index.add_file(tokens, form, order, 0, cuts[:-1], old.number if old else None)
        if old:
            self._unlist(old)
        document = _Document(key, place, form, order, by_piece if len(parts) > 1 else {})
        self.held_bytes += _bytes_of(document)
        return document

    def _forget(self, view: View) -> list[_Document]:
        key = self.views.pop(view)
        del self._trees[view.member].files[view.path].views[key]
        self._count(view, key, -1)
        for document in view.documents:
            document.views.remove(view)
        return view.documents

    def _free(self, documents: list[_Document]) -> None:
        for document in documents:
            if document.views:
                self._rank(document, document.version)
            elif self._documents.get(document.key) is document:
                self.index.remove_file(document.number)
                self._unlist(document)

    def _unlist(self, document: _Document) -> None:
        del self._documents[document.key]
        self.held_bytes -= _bytes_of(document)


def _outdated_by(view: View, key: bytes, earlier: dict[bytes, View]) -> list[View]:
    if not view.path:
        return [earlier[key]] if key in earlier else []
    lines = set(view.text.split("\n")) if earlier else set()

    def is_covered(old: View) -> bool:
        if _COVERED * len(old.text) > 2 * len(view.text):
            return False
        own = old.text.split("\n")
        return sum(len(line) + 1 for line in own if line in lines) > _COVERED * len(old.text)

    kept = [old for old in earlier.values() if not is_covered(old)]
    if len(kept) >= _MAX_VIEWS:
        largest = max(kept, key=lambda old: len(old.text))
        kept.remove(next(old for old in kept if old is not largest))
    return [old for old in earlier.values() if old not in kept]


def _endings(path: str) -> list[str]:
    parts = path.rsplit("/", _MAX_DEPTH)
    return list({"/".join(parts[start:]) for start in range(1, len(parts))} - {""})


def _bytes_of(document: _Document) -> int:
    return sum(map(len, document.tokens.values())) * 4
