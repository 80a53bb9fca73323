"""Seeded random requests, with the lengths and the timing at which speculative decoding tends to go wrong.

Requests come in bursts. Each burst favours a few lengths and options, because a fault often needs the same rare thing
in several requests, or needs a common thing to be absent from a whole batch.
"""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

Item = TypeVar("Item")
Options = dict[str, Any]
"""Sampling options go by the names that both vLLM's HTTP API and its SamplingParams use."""

BURST_SIZE = 10
_EDGES_A_BURST = 2  # An edge is a length, in tokens, at which the engine changes its code path.
_TOP_LOGPROBS = 5
_LONGEST_USUAL_PROMPT = 48
_LONGEST_USUAL_REPLY = 24
_PATTERNS = (r"([a-d]{2,5} ){3,6}", r"(dark red apple|light blue plum)(, (ripe|raw)){1,2}", r"[0-9]{2}(\.[0-9]){4,8}")
_SCHEMA = {"enum": ["a dark red apple", "a light blue plum"]}


@dataclass(frozen=True)
class Limits:
    """An engine changes its code path at these lengths. A wrong guess only makes the traffic less pointed."""

    width: int
    """A draft has at most this many tokens."""
    depth: int
    """The model drafter proposes this many tokens. The depth is 0 if the engine has no drafter."""
    block_size: int
    graph_sizes: Sequence[int]
    max_model_len: int
    """No prompt and reply together are longer."""


@dataclass(frozen=True)
class Request:
    number: int
    prompt: tuple[int, ...]
    options: Options
    delay_steps: int
    """The request arrives this many steps after the previous request."""
    abort_after: int | None
    """The client hangs up once it has this many tokens."""
    mistakes: tuple[float, ...]
    """The request's drafts are wrong at these places, given as fractions of the reply's length."""

    @property
    def takes_likeliest(self) -> bool:
        """Returns whether each token must be the one that the model itself finds likeliest."""
        return self.options["temperature"] == 0 and self.options.keys() <= _PLAIN_OPTIONS

    def guess(self, reply: Sequence[Item], fillers: Sequence[Item]) -> list[Item]:
        """Returns the text to draft from: the reply with a filler at each mistake, then both (distinct) `fillers`."""
        guess = [*reply, *fillers]
        for fraction in self.mistakes:
            place = int(fraction * len(reply))
            guess[place] = next(filler for filler in fillers if filler != guess[place])
        return guess


class Traffic:
    def __init__(self, seed: int, limits: Limits, text: Sequence[int]) -> None:
        """Prompts are stretches of `text`."""
        self._chance = random.Random(seed)
        self._limits = limits
        self._text = text
        self._numbers = itertools.count()
        self._edges_left: list[int] = []
        self._conversations: list[tuple[int, ...]] = []

    def burst(self) -> list[Request]:
        if len(self._edges_left) < _EDGES_A_BURST:
            self._edges_left += self._shuffled_edges()
        edges = [self._edges_left.pop(0) for _ in range(_EDGES_A_BURST)]
        options = self._chance.sample(_OPTION_MAKERS, 3)
        return [self._request(edges, options) for _ in range(BURST_SIZE)]

    def answered(self, request: Request, reply: Sequence[int]) -> None:
        """Later prompts may go on from this reply, and so read the cache blocks that its drafts filled."""
        self._conversations.append((*request.prompt, *reply))

    def _shuffled_edges(self) -> list[int]:
        """Returns the lengths at which the engine changes its path. Bursts take them in turn, so short runs get all."""
        limits = self._limits
        graph_size = self._chance.choice([size for size in limits.graph_sizes if size < limits.max_model_len] or [1])
        edges = [1, limits.depth + 1, limits.width + 1, limits.block_size, graph_size]
        self._chance.shuffle(edges)
        return edges

    def _request(self, edges: Sequence[int], makers: Sequence["_OptionMaker"]) -> Request:
        chance = self._chance
        prompt = self._prompt(edges)
        max_tokens = chance.randint(2, _LONGEST_USUAL_REPLY)
        if chance.random() < 0.1:
            max_tokens += self._limits.width
        options: Options = {
            "temperature": 0,
            "max_tokens": min(max_tokens, self._limits.max_model_len - len(prompt)),
            "ignore_eos": True,
            "logprobs": _TOP_LOGPROBS if chance.random() < 0.9 else None,
        }
        if chance.random() < 0.4:
            options |= chance.choice(makers)(chance, self._stretch(32))
        options["min_tokens"] = min(options.get("min_tokens", 0), options["max_tokens"])
        return Request(
            number=next(self._numbers),
            prompt=prompt,
            options={name: value for name, value in options.items() if value or name == "temperature"},
            delay_steps=chance.choice([0, 0, 1, 2, 3, 5]),
            abort_after=chance.randint(1, max_tokens) if chance.random() < 0.1 else None,
            mistakes=tuple(chance.random() for _ in range(chance.choice([0, 1, 2, max_tokens // 3]))),
        )

    def _prompt(self, edges: Sequence[int]) -> tuple[int, ...]:
        """Returns a prompt. The engine reads only the part that is not cached, so that part gets an edge's length."""
        chance = self._chance
        limits = self._limits
        new_len = chance.randint(1, _LONGEST_USUAL_PROMPT)
        if chance.random() < 0.7:
            new_len = max(1, chance.choice(edges) + chance.choices([-1, 0, 1], [1, 8, 1])[0])
        if chance.random() < 0.03:
            new_len = limits.max_model_len - chance.randint(2, _LONGEST_USUAL_REPLY)  # The reply runs into the limit.
        new_len = min(new_len, limits.max_model_len - 2)
        start: tuple[int, ...] = ()
        if self._conversations and chance.random() < 0.5:
            # The longer of two conversations is taken, since a short one fills no cache block.
            earlier = max(chance.choices(self._conversations[-BURST_SIZE:], k=2), key=len)
            start = earlier[: limits.max_model_len - 2 - new_len]
            if chance.random() < 0.7:
                start = start[: len(start) // limits.block_size * limits.block_size]
        return start + self._stretch(new_len)

    def _stretch(self, length: int) -> tuple[int, ...]:
        first = self._chance.randrange(len(self._text))
        return tuple(itertools.islice(itertools.cycle(self._text), first, first + length))


_OptionMaker = Callable[[random.Random, Sequence[int]], Options]
"""An option maker's second argument holds tokens that the vocabulary is sure to have."""


def _seeded(chance: random.Random, tokens: Sequence[int]) -> Options:
    cuts: list[Options] = [{}, {"top_k": 20}, {"top_p": 0.8}, {"min_p": 0.2}]
    cut = chance.choice(cuts)
    return {"temperature": chance.choice([0.6, 1.0]), "seed": chance.randint(1, 1 << 30)} | cut


def _unseeded(chance: random.Random, tokens: Sequence[int]) -> Options:
    """With one candidate, a sample takes the verifier's random path and can still be compared."""
    return {"temperature": 1.0, "top_k": 1}


def _penalised(chance: random.Random, tokens: Sequence[int]) -> Options:
    return {"presence_penalty": 0.4, "frequency_penalty": chance.choice([0.3, 1.5]), "repetition_penalty": 1.2}


def _biased(chance: random.Random, tokens: Sequence[int]) -> Options:
    return {"logit_bias": {token: chance.uniform(-3, 3) for token in tokens[:8]}}


def _ending_at_a_token(chance: random.Random, tokens: Sequence[int]) -> Options:
    allowed = sorted(set(tokens))
    return {
        "allowed_token_ids": allowed,
        "frequency_penalty": 1.5,
        "stop_token_ids": chance.sample(allowed, len(allowed) // 4),
        "min_tokens": chance.randint(0, 8),
    }


def _ending_at_a_string(chance: random.Random, tokens: Sequence[int]) -> Options:
    return {
        "allowed_token_ids": sorted(set(tokens)),
        "frequency_penalty": 1.5,
        "stop": chance.sample("etaoinsr", 2),
        "min_tokens": chance.randint(0, 8),
    }


def _with_a_grammar(chance: random.Random, tokens: Sequence[int]) -> Options:
    grammar = chance.choice([{"json": _SCHEMA}, *({"regex": pattern} for pattern in _PATTERNS)])
    sampling = _seeded(chance, tokens) if chance.random() < 0.3 else {}
    return {"structured_outputs": grammar, "ignore_eos": False} | sampling


_OPTION_MAKERS = (_seeded, _unseeded, _penalised, _biased, _ending_at_a_token, _ending_at_a_string, _with_a_grammar)
_PLAIN_OPTIONS = {"temperature", "max_tokens", "ignore_eos", "logprobs"}


def without_seed_or_allowed_tokens(request: Request) -> Request:
    """Returns the request without two options that some vLLM releases mix up, even into other users' replies."""
    options = {name: value for name, value in request.options.items() if name not in ("seed", "allowed_token_ids")}
    return replace(request, options=options | {"temperature": 0})
