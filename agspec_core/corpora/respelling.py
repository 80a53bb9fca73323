"""Indexes the next part of a text that a model is copying, in the spelling that the copy has shown so far.

A spelling is how a copy differs from its source between the words: in line prefixes, indentation and escapes.
"""

from collections import OrderedDict
from collections.abc import Callable

from agspec_core import _native
from agspec_core.text import wrappers
from agspec_core.text.forms import Form, render
from agspec_core.text.spelling import PLAIN, Spelling, infer
from agspec_core.text.tokenizer import Tokenizer

_SPELLINGS_PER_INDEX = 4  # A diff needs three: for its kept, removed and added lines.
_MAX_INDEXES = 4096
# Both distances are in tokens, from the last copied word.
_COMPARED_AHEAD = 24
_RESPELLED_BEHIND = 16


class Respeller:
    """Only one thread at a time may call a respeller. `has_room` says whether an index may take so many more tokens."""

    def __init__(
        self, tokenizer: Tokenizer, has_room: Callable[[_native.LiveIndex, int], bool] = lambda index, tokens: True
    ) -> None:
        self._tokenizer = tokenizer
        self._has_room = has_room
        self._known: OrderedDict[int, list[Spelling]] = OrderedDict()  # Each index's latest spelling comes first.

    def respell(self, copy: _native.Copy) -> None:
        index = copy.index
        source = copy.source
        compared = self._text(source[: copy.copied_len + _COMPARED_AHEAD])
        ahead = self._text(source[max(copy.copied_len - _RESPELLED_BEHIND, 0) :])
        # The source may itself be in a JSON string, as the model's own earlier tool call is.
        is_quoted = compared.count("\\n") > 2 * compared.count("\n")
        if is_quoted:
            compared = wrappers.unescaped(compared)
            ahead = wrappers.unescaped(ahead)

        known = self._known.pop(index.id, [])
        spelling = infer(compared, self._text(copy.written), known)
        self._known[index.id] = list(dict.fromkeys([spelling, *known]))[:_SPELLINGS_PER_INDEX]
        if len(self._known) > _MAX_INDEXES:
            self._known.popitem(last=False)
        index.has_respelled = spelling != PLAIN

        respelled = spelling.write(ahead)
        if respelled == (render(ahead, Form.ESCAPED) if is_quoted else ahead):
            return
        tokens = self._tokenizer.encode(respelled)
        if self._has_room(index, len(tokens)):
            index.add_tool_output(tokens, Form.RESPELLED)

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._tokenizer.vocab_size])
