"""Hugging Face and Tekken tokenizers behind one interface."""

import base64
import contextlib
import functools
import hashlib
import importlib.util
import json
from array import array
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from agspec_core.text import hub
from agspec_proto.errors import UserError

_END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|endoftext|>", "</s>")


class TokenizerError(UserError, ValueError):
    """A tokenizer cannot be loaded, or is not the one expected."""


class Tokenizer(Hashable, Protocol):
    end_token: int
    """This token ends each recorded output in a replay. A running engine uses its own end tokens."""
    vocab_size: int

    def encode(self, text: str) -> "array[int]":
        """Returns the text's tokens without adding special ones, and releases the GIL meanwhile."""

    def decode(self, tokens: Sequence[int]) -> str: ...


class HuggingFaceTokenizer:
    def __init__(self, definition: bytes) -> None:
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(definition.decode())
            # vLLM and aider hold the library below 1.0, and a base install gets 1.0, whose API differs.
            # In both versions, only the batch calls are sure to release the GIL.
            if hasattr(loaded, "compile"):
                self._tokenizer = loaded.compile()
                self._encode_batch = functools.partial(self._tokenizer.encode_batch, padding=None, truncation=None)
            else:
                loaded.no_truncation()
                loaded.no_padding()
                self._tokenizer = loaded
                self._encode_batch = loaded.encode_batch_fast
        except Exception as error:  # The library raises nothing narrower.
            raise TokenizerError(f"not a valid tokenizer.json: {error}") from error
        self.vocab_size: int = self._tokenizer.get_vocab_size()
        # The definition does not say which token ends a turn. Any token that ordinary text lacks will do.
        known = (self._tokenizer.token_to_id(name) for name in _END_TOKENS)
        self.end_token: int = next((token for token in known if token is not None), self.vocab_size)

    def encode(self, text: str) -> "array[int]":
        return array("I", self._encode_batch([text], add_special_tokens=False)[0].ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))


class TekkenTokenizer:
    """Uses tiktoken directly, as mistral-common's class takes a second longer to load, which a restart cannot spare."""

    def __init__(self, definition: bytes) -> None:
        import tiktoken

        try:
            document = json.loads(definition)
            config = document["config"]
            self.vocab_size: int = config["default_vocab_size"]
            # Control tokens take the first ids. Early files do not name them.
            controls = config["default_num_special_tokens"]
            named = {each["rank"]: each["token_str"] for each in document.get("special_tokens") or ()} or {2: "</s>"}
            names = [named.get(token, f"<SPECIAL_{token}>") for token in range(controls)]
            self.end_token: int = names.index("</s>")
            entries = document["vocab"][: self.vocab_size - controls]
            ids = {base64.b64decode(each["token_bytes"]): controls + each["rank"] for each in entries}
            self._pieces = [*map(str.encode, names), *ids]
            # tiktoken would panic over either fault, while loading or later.
            if list(ids.values()) != list(range(controls, self.vocab_size)):
                raise ValueError("some tokens are missing or repeated")
            if any(bytes([byte]) not in ids for byte in range(256)):
                raise ValueError("not every byte has a token")
            self._encoding = tiktoken.Encoding(
                "tekken", pat_str=config["pattern"], mergeable_ranks=ids, special_tokens={}
            )
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise TokenizerError(f"not a valid tekken.json: {error!r}") from error

    def encode(self, text: str) -> "array[int]":
        return array("I", self._encoding.encode(text))  # `encode_ordinary` panics where this raises.

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self._pieces[token] for token in tokens).decode(errors="replace")


class Caching:
    """Remembers each text's tokens, since a replay of logs indexes the same files once per drafting policy."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.end_token = tokenizer.end_token
        self.vocab_size = tokenizer.vocab_size
        self._tokenizer = tokenizer
        self._tokens: dict[bytes, array[int]] = {}

    def encode(self, text: str) -> "array[int]":
        key = digest(text)
        if key not in self._tokens:
            self._tokens[key] = self._tokenizer.encode(text)
        return self._tokens[key][:]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)


def digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def fingerprint(tokenizer: Tokenizer) -> str:
    """Returns a hash that is equal for tokenizers that give text the same ids, however each was saved or extended."""
    sample = tokenizer.decode(range(1000, 30_000, 7))
    tokens = tokenizer.encode(f"def f(x):\n\t    return 12345\r\n{sample}")
    return hashlib.sha256(f"{sample}{tokens.tolist()}".encode()).hexdigest()[:16]


def load_tokenizer(name: str) -> Tokenizer:
    """Returns the tokenizer of a hub model, a folder or a file. The name `tekken` means the one in mistral-common."""
    path = tokenizer_file(name)
    kind = TekkenTokenizer if path.name.startswith("tekken") else HuggingFaceTokenizer
    try:
        return kind(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except (OSError, TokenizerError) as error:
        raise TokenizerError(f"{path}: {error}") from error


# The names are in vLLM's order of preference, for models that ship both files.
_FILE_NAMES = ("tekken.json", "tokenizer.json")


def tokenizer_file(name: str) -> Path:
    if name == "tekken":
        return _require_mistral_common() / "data" / "tekken_240911.json"
    path = Path(name).expanduser()
    if path.is_file():
        return path
    cause = "" if path.is_dir() else hub.download(name, _FILE_NAMES)
    for file_name in _FILE_NAMES:
        file = path / file_name if path.is_dir() else hub.cached(name, file_name)
        if file and file.is_file():
            return file
    if cause:
        raise TokenizerError(f"{name} is not a file or folder, and the model hub said: {cause}")
    raise TokenizerError(f"{name} has neither a tokenizer.json nor a tekken.json")


def is_on_this_machine(name: str) -> bool:
    """Returns whether a folder of that name, or the hub's cache, holds a tokenizer."""
    folder = Path(name)
    with contextlib.suppress(OSError, ValueError):
        return any((folder / each).is_file() or hub.cached(name, each) for each in _FILE_NAMES)
    return False


def _require_mistral_common() -> Path:
    spec = importlib.util.find_spec("mistral_common")
    if spec is None or spec.origin is None:
        raise TokenizerError(
            "the name `tekken` means the file in mistral-common; install that, or give the path of a tekken.json"
        )
    return Path(spec.origin).parent
