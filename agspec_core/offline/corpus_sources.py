"""Finds documents in logs, text files and source folders for the global corpus, which every session drafts from."""

import functools
import re
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from agspec_core.offline import logs
from agspec_core.text.tokenizer import Tokenizer
from agspec_proto.files.text import FileError, read_text

_PIECE_CHARS = 1 << 20  # A tokenizer needs many times a text's size while it works.
_BATCH_CHARS = 1 << 18
_THREADS = 4
_LOOKS_LIKE_LOG = re.compile(r'"(?:role|from|source|type|speaker)": ?"(?:assistant|gpt|agent|ai|model)"|"tool_calls"')

# Each pattern starts with a literal, which `re` finds far faster than a choice between literals.
_SECRETS = [
    (name, re.compile(pattern))
    for name, pattern in [
        ("a private key", r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY"),
        ("an AWS access key", r"AKIA[0-9A-Z]{16}\b"),
        ("a GitHub token", r"gh[pousr]_[A-Za-z0-9]{30}"),
        ("a GitHub token", r"github_pat_\w{30}"),
        ("a Hugging Face token", r"hf_[A-Za-z0-9]{30}"),
        ("a Slack token", r"xox[abpr]-[A-Za-z0-9-]{15}"),
        ("a Google API key", r"AIza[\w-]{35}"),
        ("an API key", r"sk[-_](?<![A-Za-z]sk[-_])(?=[\w-]{0,40}\d)[\w-]{24}"),
        ("a signed token", r"eyJ[\w-]{10,200}\.eyJ[\w-]{10}"),
        ("a password in a URL", r"://[\w.-]{1,64}:[^\s/@{$<]{6,64}@"),
        *(
            (
                "a password or key",
                word
                + r"""(?!(?i:i[sz]er))\w{0,20}\\?["']? ?[=:] ?\\?["']?(?=[\w/+-]{0,40}\d)[\w/+-]{12,}(?![\w(.\[])""",
            )
            for word in ("PASSWORD", "password", "SECRET", "secret", "API_KEY", "api_key", "TOKEN")
        ),
    ]
]


@dataclass(frozen=True)
class _Document:
    text: str
    is_reply: bool


def secret_in(text: str) -> str | None:
    """Returns the kind of credential that the text seems to hold, or None. The patterns can miss, or match wrongly."""
    return next((name for name, pattern in _SECRETS if pattern.search(text)), None)


def documents(
    inputs: Sequence[Path],
    tokenizer: Tokenizer,
    *,
    on_skip: Callable[[FileError], None],
    on_secret: Callable[[Path, str], None],
    on_unread_log: Callable[[FileError], None],
) -> Iterator["array[int]"]:
    """Yields each document's tokens. A log gives only its replies, since those are what a model will write again."""

    def encode(batch: list[_Document]) -> list["array[int]"]:
        end = array("I", [tokenizer.end_token])
        return [tokenizer.encode(each.text) + end if each.is_reply else tokenizer.encode(each.text) for each in batch]

    with ThreadPoolExecutor(_THREADS) as pool:
        pending: deque[Future[list[array[int]]]] = deque()
        batch: list[_Document] = []
        chars = 0
        for source, found in logs.each_source(inputs, functools.partial(_read, on_unread_log), on_skip):
            if kind := next(filter(None, (secret_in(document.text) for document in found)), None):
                on_secret(source, kind)
            for document in found:
                batch.append(document)
                chars += len(document.text)
                if chars >= _BATCH_CHARS:
                    pending.append(pool.submit(encode, batch))
                    batch = []
                    chars = 0
                if len(pending) > 2 * _THREADS:
                    yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
        yield from encode(batch)


def _read(on_unread_log: Callable[[FileError], None], source: Path, in_folder: bool) -> list[_Document]:
    # Other folders have been expanded to their files, so a folder here is one session's log in many files.
    if source.is_dir() or logs.may_be_log(source):
        try:
            return [_Document(log.written(call), is_reply=True) for log in logs.read(source) for call in log.calls]
        except FileError as error:
            # Source folders hold JSON and Markdown that is no log, and JSON with comments.
            if source.is_dir() or logs.must_be_log(source) or isinstance(error, logs.BrokenLogError):
                raise
            if source.name.endswith((".json", ".json.gz")) and _LOOKS_LIKE_LOG.search(read_text(source)):
                on_unread_log(error)
    if in_folder and _is_binary(source):
        return []
    text = read_text(source)
    if "\0" in text:
        raise FileError(source, "not text")
    starts = range(0, len(text), _PIECE_CHARS)
    return [_Document(text[start : start + _PIECE_CHARS], is_reply=False) for start in starts]


def _is_binary(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError as error:
        raise FileError(path, error.strerror) from error
    return b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff")) and path.suffix != ".gz"
