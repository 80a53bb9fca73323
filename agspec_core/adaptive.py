"""The learned policy, `adaptive`, and the weights that it starts from. Its rules are in `native/`."""

import random
from collections.abc import Sequence
from pathlib import Path

from agspec_core import _native
from agspec_core.cost import Cost
from agspec_core.storage import read_document, write_document

ENGINE = _native.Engine.recent
WEIGHTS_FILE = Path(__file__).with_name("adaptive_weights.json")
_WEIGHTS_VERSION = 1
_TRAINED_INERTIA = 5.0
_UNTRAINED_INERTIA = 0.1


def policy(cost: Cost, corpus: _native.GlobalCorpus | None = None, cap: int | None = None) -> _native.AdaptivePolicy:
    weights = read_document(WEIGHTS_FILE, "weights", _WEIGHTS_VERSION)["weights"].split()
    cap = cap or cost.max_draft_len
    return _native.AdaptivePolicy(corpus, cap, cost.per_token, list(map(float, weights)), _TRAINED_INERTIA)


def untrained_policy(cost: Cost) -> _native.AdaptivePolicy:
    chance = random.Random(0)
    weights = [chance.uniform(-0.1, 0.1) for _ in range(_native.WEIGHT_COUNT)]
    return _native.AdaptivePolicy(None, cost.max_draft_len, cost.per_token, weights, _UNTRAINED_INERTIA)


def write_weights(weights: Sequence[float]) -> None:
    write_document(WEIGHTS_FILE, "weights", _WEIGHTS_VERSION, {"weights": " ".join(f"{each:.3f}" for each in weights)})
