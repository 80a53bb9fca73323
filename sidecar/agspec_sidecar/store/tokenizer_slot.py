"""Holds the sidecar's one tokenizer, which an engine may supply only after agents have sent files to index."""

import threading
from collections.abc import Callable

import structlog

from agspec_core.corpora.global_corpus import CorpusFile
from agspec_core.text.tokenizer import HuggingFaceTokenizer, TekkenTokenizer, Tokenizer, TokenizerError, fingerprint
from agspec_proto.v1.engine_pb2 import RegisterEngineRequest

log = structlog.get_logger()


class TokenizerSlot:
    """The tokenizer is set only once, since indexed tokens would mean nothing under another."""

    def __init__(self, tokenizer: Tokenizer | None, corpus: CorpusFile | None) -> None:
        if tokenizer and corpus:
            corpus.check_tokenizer(tokenizer)
        self._corpus = corpus
        self.tokenizer = tokenizer
        self._changed = threading.Condition()
        self._learning = threading.Lock()
        self._listeners: list[Callable[[str], None]] = []

    def tell_fingerprint(self, listener: Callable[[str], None]) -> None:
        """Calls `listener` once with the tokenizer's fingerprint, now or when a tokenizer arrives."""
        with self._learning:
            if self.tokenizer:
                listener(fingerprint(self.tokenizer))
            else:
                self._listeners.append(listener)

    def wait(self, timeout_s: float) -> Tokenizer | None:
        with self._changed:
            return self._changed.wait_for(lambda: self.tokenizer, timeout_s)

    def learn(self, request: RegisterEngineRequest) -> None:
        """Takes the engine's tokenizer if there is none yet. Raises TokenizerError if the engine's tokens differ."""
        with self._learning:
            tokenizer = self.tokenizer or _load(request)
            if tokenizer is None:
                return
            if tokenizer.encode(request.probe_text).tolist() != list(request.probe_tokens):
                raise TokenizerError(
                    "the sidecar already has another tokenizer than the engine's; "
                    "restart the sidecar without --tokenizer, or give this engine its own"
                    if self.tokenizer
                    else "the engine's tokenizer definition does not reproduce the engine's own tokens"
                )
            if self.tokenizer is None:
                if self._corpus:
                    self._corpus.check_tokenizer(tokenizer)
                for listener in self._listeners:
                    listener(fingerprint(tokenizer))
                log.info("tokenizer_learned", kind=request.WhichOneof("tokenizer"))
            with self._changed:
                self.tokenizer = tokenizer
                self._changed.notify_all()


def _load(request: RegisterEngineRequest) -> Tokenizer | None:
    if request.HasField("hugging_face_json"):
        return HuggingFaceTokenizer(request.hugging_face_json)
    if request.HasField("tekken_json"):
        return TekkenTokenizer(request.tekken_json)
    return None
