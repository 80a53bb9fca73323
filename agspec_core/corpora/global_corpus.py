"""Builds and opens the global corpus, which is fixed text that every request may draft from.

The file is little-endian: a header of HEADER_BYTES, then the text, then the suffix array, both as
32-bit words (`native/index/global_corpus.h` defines them). The header is MAGIC, the format version as a
word, and `Info` as JSON padded with spaces.
"""

import json
import mmap
import os
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy
from numpy.typing import NDArray

from agspec_core import _native
from agspec_core.text.tokenizer import Tokenizer, TokenizerError, fingerprint
from agspec_proto.files.storage import check_version, replacing
from agspec_proto.files.text import FileError

VERSION = 1
MAGIC = b"AgSpecCorpus"
HEADER_BYTES = 4096
_PREFIX = struct.Struct(f"<{len(MAGIC)}sI")
_SEPARATOR = array("I", [0xFFFFFFFF])
_CHUNK = 1 << 22  # Handling only this many words at once bounds the temporary arrays.
_MAX_WORDS = 700_000_000  # A 32-bit suffix sort can take no more, at three bytes a word.

Words = NDArray[numpy.uint32]


@dataclass(frozen=True)
class Info:
    tokenizer: str
    tokenizer_fingerprint: str
    documents: int
    tokens: int
    indexed: int
    """The suffix array has this many entries."""
    crc32: int
    """The checksum covers everything after the header."""

    @property
    def text_words(self) -> int:
        return self.tokens + self.documents + 1

    @property
    def file_bytes(self) -> int:
        return HEADER_BYTES + 4 * (self.text_words + self.indexed)


class CorpusFile:
    """Opening maps the file and reads only its header, so processes share one copy."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.info = _read_header(path, file.read(HEADER_BYTES))
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._checked = os.fstat(file.fileno())
        except OSError as error:
            raise FileError(path, error.strerror) from error
        if len(self._map) != self.info.file_bytes:
            raise FileError(path, f"has {len(self._map)} bytes, not {self.info.file_bytes}; it is cut short or damaged")
        self._guard = _native.MappingGuard(numpy.frombuffer(self._map, numpy.uint32))
        words = numpy.frombuffer(self._map, numpy.uint32, offset=HEADER_BYTES)
        self.index = _native.GlobalCorpus(words[: self.info.text_words], words[self.info.text_words :])

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        if fingerprint(tokenizer) != self.info.tokenizer_fingerprint:
            raise TokenizerError(
                f"{self.path} was built with another tokenizer ({self.info.tokenizer}); build it with the model's"
            )

    def check_contents(self) -> None:
        """Reads the whole file, and raises FileError if its checksum is wrong."""
        if zlib.crc32(memoryview(self._map)[HEADER_BYTES:]) != self.info.crc32:
            raise FileError(self.path, "its checksum is wrong, so it is damaged; build it again")

    def check_unchanged(self) -> None:
        """Stops drafts from a file that was written over in place, and raises FileError. A rename does no harm."""
        try:
            now = self.path.stat()
        except OSError:
            return
        if os.path.samestat(now, self._checked) and now.st_mtime_ns != self._checked.st_mtime_ns:
            self._checked = now
            if zlib.crc32(memoryview(self._map)[HEADER_BYTES:]) != self.info.crc32:
                self.index.abandon()
                raise FileError(self.path, "was written over while in use; restart the sidecar to draft from it again")


def write_corpus(path: Path, documents: Iterable["array[int]"], tokenizer: Tokenizer, tokenizer_name: str) -> Info:
    with replacing(path) as file:
        file.seek(HEADER_BYTES)
        file.write(_SEPARATOR)
        crc32 = zlib.crc32(_SEPARATOR)
        count = 0
        tokens = 0
        for document in documents:
            count += 1
            tokens += len(document)
            if tokens + count > _MAX_WORDS:
                raise FileError(path, f"a corpus holds at most {_MAX_WORDS:,} tokens")
            words = document + _SEPARATOR
            file.write(words)
            crc32 = zlib.crc32(words, crc32)
        if tokens == count or not tokens:
            raise FileError(path, "not written: the inputs hold no text")
        file.flush()

        indexed = 0
        text = numpy.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), numpy.uint32, offset=HEADER_BYTES)
        for chunk in _sorted_offsets(text):
            file.write(chunk.data)
            crc32 = zlib.crc32(chunk.data, crc32)
            indexed += len(chunk)
        info = Info(tokenizer_name[-200:], fingerprint(tokenizer), count, tokens, indexed, crc32)
        file.seek(0)
        file.write((_PREFIX.pack(MAGIC, VERSION) + json.dumps(asdict(info)).encode()).ljust(HEADER_BYTES))
    return info


def corpus_in_memory(documents: Iterable["array[int]"]) -> _native.GlobalCorpus:
    words = array("I", _SEPARATOR)
    for document in documents:
        words += document + _SEPARATOR
    text = numpy.frombuffer(words, numpy.uint32)
    return _native.GlobalCorpus(text, numpy.concatenate(list(_sorted_offsets(text))))


def _sorted_offsets(text: Words) -> Iterator[Words]:
    """Yields, in chunks, the offsets in `text`, sorted by the tokens before each offset, read backwards.

    The sorter takes bytes. Three big-endian bytes for each token keep the tokens' order, in 3/4 of the memory.
    """
    from pydivsufsort import divsufsort

    packed = numpy.empty((len(text), 3), numpy.uint8)
    for start in range(0, len(text), _CHUNK):
        chunk = text[::-1][start : start + _CHUNK]
        if ((chunk >= 0xFFFFFF) & (chunk != _SEPARATOR[0])).any():
            raise TokenizerError("a corpus cannot hold token ids above 16,777,214")
        packed[start : start + _CHUNK] = chunk.astype(">u4").view(numpy.uint8).reshape(-1, 4)[:, 1:]
    suffixes = divsufsort(packed.reshape(-1))
    del packed
    for start in range(0, len(suffixes), _CHUNK):
        starts = suffixes[start : start + _CHUNK]
        offsets = len(text) - starts[(starts % 3 == 0) & (starts > 0)] // 3
        inside = (text[offsets] != _SEPARATOR[0]) & (text[offsets - 1] != _SEPARATOR[0])
        yield offsets[inside].astype(numpy.uint32)


def _read_header(path: Path, header: bytes) -> Info:
    if len(header) < _PREFIX.size or not header.startswith(MAGIC):
        raise FileError(path, "not an AgSpec corpus; `agspec corpus build` makes one")
    check_version(path, "corpus", _PREFIX.unpack_from(header)[1], VERSION)
    try:
        info = Info(**json.loads(header[_PREFIX.size :]))
        if not all(isinstance(count, int) and count >= 0 for count in (info.documents, info.tokens, info.indexed)):
            raise ValueError
    except (TypeError, ValueError) as error:
        raise FileError(path, "its header is cut short or damaged") from error
    return info
