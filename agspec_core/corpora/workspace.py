"""Which text a session holds of each file. An edit costs what it changed, and text that it outdates is freed."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from agspec_core import _native
from agspec_core.text import pieces
from agspec_core.text.forms import Form, render
from agspec_core.text.tokenizer import Tokenizer, digest

_MAX_VIEWS = 32  # Of one file.
_COVERED = 0.8  # A view with this fraction of an earlier one's lines is a later version of it.
_MAX_DEPTH = 16  # Of the folders by which two names of one file are matched.


@dataclass(eq=False)
class _Document:
    """One form of one text, in the index. Files with the same text share it."""

    key: Hashable
    number: int
    form: Form
    owner: int
    """The earliest file that has it."""
    tokens: "dict[int, array[int]]"
    """By each piece's hash, for the next version."""
    version: int = 0
    views: "set[View]" = field(default_factory=set)


@dataclass(eq=False)
class View:
    """A file, or the part of one that a tool showed."""

    path: str
    text: str
    is_edited: bool
    member: int
    documents: list[_Document] = field(default_factory=list)


@dataclass
class _File:
    order: int
    """Of opening."""
    views: dict[bytes, View] = field(default_factory=dict)
    """By their text's digest, the oldest first."""


@dataclass
class _Tree:
    """The files as one member of a group sees them."""

    files: dict[str, _File] = field(default_factory=dict)
    by_ending: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


def member_bit(member: int) -> int:
    return 1 << member % 64


class Workspace:
    """One thread at a time may use it. A group's members each have their own files, and share equal text."""

    def __init__(self, index: _native.LiveIndex, tokenizer: Tokenizer) -> None:
        self.index = index
        self.member = 0
        """Whose files the next calls are about."""
        self.forms = {Form.RAW}
        """For the files that are added from now on."""
        self.views: dict[View, bytes] = {}
        """The oldest first, with their digests."""
        self.held_bytes = 0
        """Beside the index."""
        self._tokenizer = tokenizer
        self._trees: defaultdict[int, _Tree] = defaultdict(_Tree)
        self._texts: dict[bytes, tuple[str, int]] = {}  # By digest, with how many views have it.
        self._documents: dict[Hashable, _Document] = {}
        self._clock = itertools.count(1)

    @property
    def _files(self) -> dict[str, _File]:
        return self._trees[self.member].files

    def add(self, path: str, text: str, *, replaces: bool) -> None:
        version, key = next(self._clock), digest(text)
        if path not in self._files:
            self._files[path] = _File(version)
            for ending in _endings(path):
                self._trees[self.member].by_ending[ending].add(path)
        file, view = self._files[path], View(path, text, replaces and bool(path), self.member)
        outdated = list(file.views.values()) if view.is_edited else _outdated_by(view, key, file.views)
        view.is_edited |= key in file.views and file.views[key].is_edited
        released = [document for old in outdated for document in self._forget(old)]
        for other in (each for each in file.views.values() if each.is_edited) if path else ():
            # What was shown later may be newer still.
            other.is_edited = False
            for document in other.documents:
                self._rank(document, version - 1)
        try:
            self._index_view(view, key, file.order, version, released)
        finally:
            file.views[key], self.views[view] = view, key
            self._count(view, key, 1)
            self._free(released)

    def delete(self, path: str) -> None:
        for view in list(self._files[path].views.values()) if path in self._files else ():
            self._drop(view)

    def keep_latest(self, fraction: float) -> None:
        """Drops the oldest views until that fraction of the text is left. The newest always stays."""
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
        """The latest version, or the largest part seen of it. Diffs apply to this."""
        views = self._files[path].views.values() if path in self._files else {}.values()
        return max((view.text for view in reversed(views)), key=len, default="")

    def known_as(self, path: str) -> str:
        """A diff names files from the top of the repository, and a viewer may have named them otherwise."""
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
            if (document := self._documents.get(name)) is None:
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
        view.text, before = self._texts.pop(key, (view.text, 0))
        if after := before + change:
            self._texts[key] = view.text, after
        self.held_bytes += (bool(after) - bool(before)) * len(view.text)

    def _index_document(
        self, key: Hashable, form: Form, parts: list[str], order: int, old: _Document | None
    ) -> _Document:
        tokens, cuts, by_piece = array("I"), [], {}
        for number, part in enumerate(parts):
            name = hash((part, number == 0, number == len(parts) - 1))
            if (encoded := old.tokens.get(name) if old else None) is None:
                rendered = render(part, form, starts_line=number == 0, is_last=number == len(parts) - 1)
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
