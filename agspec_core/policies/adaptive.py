"""Builds the learned drafting policy, `adaptive`, and stores its weights. Its rules are in `native/policy/`."""

import itertools
import random
from collections.abc import Iterable, Mapping
from pathlib import Path

from agspec_core import _native
from agspec_core.policies.cost import LIGHT, LOADED, Cost
from agspec_proto.files.storage import read_document, write_document
from agspec_proto.files.text import FileError

INDEX = _native.IndexKind.hash_chains
WEIGHTS_FILE = Path(__file__).with_name("adaptive_weights.json")
_WEIGHTS_VERSION = 3


def policy(
    cost: Cost | None, corpus: _native.GlobalCorpus | None = None, cap: int | None = None, *, frozen: bool = False
) -> _native.AdaptivePolicy:
    """Returns a policy that drafts up to `cap` tokens. `frozen` keeps the weights as shipped.

    `cost` is the time to verify a token, from LIGHT (batch 1) to LOADED (batch 32). If None, engines' timings set it.
    """
    weights = read_weights(WEIGHTS_FILE)
    learning = _native.Learning.none if frozen else _native.Learning.serving
    cap = cap or (cost or LIGHT).max_draft_len
    return _native.AdaptivePolicy(corpus, cap, (cost or LOADED).per_token, cost is None, weights, learning)


def untrained_policy(cost: Cost) -> _native.AdaptivePolicy:
    """Returns a policy to train, with random weights, no global corpus and a fixed cost."""
    chance = random.Random(0)
    weights = [chance.uniform(-0.1, 0.1) for _, size in _native.weight_layout() for _ in range(size)]
    return _native.AdaptivePolicy(None, cost.max_draft_len, cost.per_token, False, weights, _native.Learning.training)


def read_weights(path: Path) -> list[float]:
    """Returns the weights. Raises FileError if they were trained for other features, which `make train` mends."""
    return weights_from(path, read_document(path, "weights", _WEIGHTS_VERSION)["weights"])


def write_weights(path: Path, weights: Iterable[float]) -> None:
    write_document(path, "weights", _WEIGHTS_VERSION, {"weights": named_weights(weights)})


def named_weights(weights: Iterable[float]) -> dict[str, str]:
    rest = (f"{weight:.3f}" for weight in weights)
    return {name: " ".join(itertools.islice(rest, size)) for name, size in _native.weight_layout()}


def migrated(saved: Mapping[str, str]) -> dict[str, str]:
    """Returns an earlier release's weights fitted to today's features, so that they predict as they did then.

    A new feature gets weights of 0, or negative ones if it would add candidates from token counts. Serving trains both.
    """

    def silent(name: str, size: int) -> str:
        return " ".join(["-0.5" if name.startswith("count.") else "0"] * size)

    return {name: saved.get(name) or silent(name, size) for name, size in _native.weight_layout()}


def weights_from(path: Path, named: Mapping[str, str]) -> list[float]:
    blocks = {name: text.split() for name, text in named.items()}
    layout = _native.weight_layout()
    saved_layout = {(name, len(block)) for name, block in blocks.items()}
    if misfits := {name for name, _ in set(layout) ^ saved_layout}:
        raise FileError(path, f"does not fit the policy's features at {', '.join(sorted(misfits))}")
    return [float(weight) for name, _ in layout for weight in blocks[name]]
