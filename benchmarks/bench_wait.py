"""Times how long a GPU would idle in a step of the fast mode: from the last step's tokens to the next graph's launch.

It runs vLLM's GPU path on the CPU rig, with a tiny model that is forced to write Python's standard library. The time
in Triton's interpreter is left out, as a GPU runs those kernels without holding up the host.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, cast

import tokenizers
from rich.console import Console
from rich.table import Table

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.bench.engine import Engine
from agspec_cli.bench import stand_in
from agspec_cli.processes import start_sidecar, stop
from bench_step import stdlib_sources

BATCHES = (1, 16)
VOCAB_SIZE = 2048
PROMPT_TOKENS = 1000
WARM_UP_STEPS = 10


class Wait(NamedTuple):
    plugin_s: float
    vllm_s: float


class Stopwatch:
    """The stopwatch divides each step's wait between the plugin and vLLM, by wrapping the calls between the two."""

    def __init__(self) -> None:
        import torch
        from triton.runtime.interpreter import GridExecutor

        from agspec_adapters.vllm.v2 import PlatformWorker  # type: ignore[attr-defined]

        self.waits: list[Wait] = []
        self._ours_from = 0.0
        self._theirs_from = 0.0
        self._interpreted_s = 0.0
        _before(versions, "sampled_output", self._begin_ours)
        _before(PlatformWorker, "execute_model", self._begin_theirs)
        _before(torch.cuda.CUDAGraph, "replay", self._end)
        interpret = GridExecutor.__call__

        def interpret_timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = interpret(*args, **kwargs)
            self._interpreted_s += time.perf_counter() - start
            return result

        GridExecutor.__call__ = interpret_timed

    def _begin_ours(self) -> None:
        """The plugin waits for the last step's tokens here. The rig has no device, so they are there at once."""
        self._ours_from = time.perf_counter()

    def _begin_theirs(self) -> None:
        self._interpreted_s = 0.0
        self._theirs_from = time.perf_counter()

    def _end(self) -> None:
        theirs = time.perf_counter() - self._theirs_from - self._interpreted_s
        self.waits.append(Wait(self._theirs_from - self._ours_from, theirs))


def _before(owner: Any, name: str, note: Callable[[], None]) -> None:
    method = getattr(owner, name)

    def noted(*args: Any, **kwargs: Any) -> Any:
        note()
        return method(*args, **kwargs)

    setattr(owner, name, noted)


def write_model(folder: Path) -> tokenizers.Tokenizer:
    """Writes a model, and returns its tokenizer. Triton's interpreter samples slowly, so the vocabulary is small."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(stdlib_sources("[a-c]*.py"), VOCAB_SIZE, show_progress=False, special_tokens=["</s>"])
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 4096}
    stand_in.write_model(folder, vocab_size=VOCAB_SIZE, eos_token_id=0, **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return cast(tokenizers.Tokenizer, tokenizer)


def measure(folder: Path, steps: int) -> dict[int, Wait]:
    """Returns the median wait, by batch size."""
    tokenizer = write_model(folder)
    text = [token for each in stdlib_sources("[d-h]*.py") for token in tokenizer.encode(each).ids]
    arguments = {
        "model": str(folder),
        "load_format": "dummy",
        "dtype": "float32",
        "max_model_len": 4096,
        "max_num_seqs": max(BATCHES),
        "max_num_batched_tokens": 1024,
        "kv_cache_memory_bytes": 1 << 28,
    }
    engine = Engine(arguments, with_agspec=True, forced=True)
    stopwatch = Stopwatch()
    medians = {}
    for batch in BATCHES:
        for number in range(batch):
            start = 4000 * number
            reply = text[start + PROMPT_TOKENS : start + 4000]
            engine.submit(f"{batch}.{number}", text[start : start + PROMPT_TOKENS], reply, {})
        for _ in range(batch + WARM_UP_STEPS):  # Each prompt takes a step.
            list(engine.step())
        stopwatch.waits.clear()
        for _ in range(steps):
            list(engine.step())
        ours, theirs = zip(*stopwatch.waits, strict=True)
        medians[batch] = Wait(statistics.median(ours), statistics.median(theirs))
        engine.abort([f"{batch}.{number}" for number in range(batch)])
    if engine.failures:
        sys.exit(f"error: the run is not valid: {dict(engine.failures)}")
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="agspec-") as name:
        socket = Path(name, "s")
        os.environ.update(
            AGSPEC_SOCKET=str(socket),
            AGSPEC_GOVERNOR="0",  # Every step must wait for drafts, even where the rig's times show no gain from them.
            AGSPEC_SELF_CHECK="0",
            AGSPEC_STEP_TIMEOUT_MS="2000",
            VLLM_ENABLE_V1_MULTIPROCESSING="0",
            VLLM_HOST_IP="127.0.0.1",
            VLLM_LOGGING_STREAM="ext://sys.stderr",
        )
        sidecar = start_sidecar(socket, "--cost", "light")
        try:
            medians = measure(Path(name, "model"), options.steps)
        finally:
            stop(sidecar)
    table = Table("batch", "ours, µs", "vLLM's, µs", "ours over vLLM's")
    figures = {}
    for batch, (ours, theirs) in medians.items():
        table.add_row(str(batch), f"{1e6 * ours:.0f}", f"{1e6 * theirs:.0f}", f"{ours / theirs:.2f}")
        figures[batch] = {
            "ours_us": round(1e6 * ours),
            "vllm_us": round(1e6 * theirs),
            "ratio": round(ours / theirs, 3),
        }
    Console().print(table)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
