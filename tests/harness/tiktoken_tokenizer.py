"""A tokenizer built as Kimi's is: a model's own code, around a tiktoken encoding. Tests copy it beside a model."""

import base64
import json
from pathlib import Path

import tiktoken
from transformers import PreTrainedTokenizer


class TiktokenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "ranks.json"}  # noqa: RUF012

    def __init__(self, vocab_file, **options):
        saved = json.loads(Path(vocab_file).read_text())
        ranks = {base64.b64decode(piece): rank for rank, piece in enumerate(saved["pieces"])}
        specials = {"[EOS]": len(ranks)}
        self.model = tiktoken.Encoding("own", pat_str=saved["pattern"], mergeable_ranks=ranks, special_tokens=specials)
        self._names = [piece.decode("latin-1") for piece in ranks] + list(specials)
        self._ids = {name: token for token, name in enumerate(self._names)}
        super().__init__(**options)

    @property
    def vocab_size(self):
        return len(self._names)

    def get_vocab(self):
        return dict(self._ids)

    def _tokenize(self, text):
        return [self._names[token] for token in self.model.encode_ordinary(text)]

    def _convert_token_to_id(self, token):
        return self._ids[token]

    def _convert_id_to_token(self, index):
        return self._names[index]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens).encode("latin-1").decode(errors="replace")
