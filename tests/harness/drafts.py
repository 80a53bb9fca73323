"""Decodes against a sidecar that knows what a plain engine wrote, and drafts it well or badly."""

import contextlib
import random
import signal
from collections import Counter

from agspec_cli.processes import start_sidecar, stop
from harness import engines, eventually
from harness.sidecars import Scripted, Stubs


def right(truth, chance):
    return truth


def ragged_and_partly_wrong(truth, chance):
    return [token if chance.random() < 0.8 else token ^ 1 for token in truth[: chance.randrange(12)]]


def knowing(texts, shape, spoil=None):
    """`texts` are whole prompts with their outputs. `shape(truth, chance)` makes a draft of what comes next."""

    def draft(tokens, limit):
        truth = next(text[len(tokens) :] for text in texts if text[: len(tokens)] == tokens)
        return shape([*truth, *[5] * limit][:limit], random.Random(len(tokens) + tokens[0]))

    return Scripted(draft, spoil)


def decode(engine, stubs, sidecar, prompts, **params):
    """Returns the outputs, and what the engine counted meanwhile."""
    eventually(lambda: not engine.call(engines.is_connected))
    with sidecar.serving(stubs.engine_socket):
        eventually(lambda: engine.call(engines.is_connected))
        before = Counter(engine.counts())
        outputs = engine.generate(prompts, **params)
        return outputs, Counter(engine.counts()) - before


def check(engine, stubs, prompts, expected, shape, **params):
    """Returns what the engine counted, and the sidecar."""
    sidecar = knowing([prompt + output for prompt, output in zip(prompts, expected, strict=True)], shape)
    outputs, counts = decode(engine, stubs, sidecar, prompts, **params)
    assert outputs == expected
    return counts, sidecar


@contextlib.contextmanager
def real_sidecar(folder, *flags, cost="light"):
    """It gets its tokenizer from the engine. The rig's timings say nothing of a GPU's, so its cost is fixed."""
    stubs = Stubs(folder)
    stubs.process = start_sidecar(stubs.socket, *["--cost", cost] * bool(cost), *flags)
    try:
        yield stubs
    finally:
        stubs.process.send_signal(signal.SIGCONT)
        stop(stubs.process)
