"""Loads workloads: folders of agent sessions to measure (eval.jsonl.gz) and to draft from (history.jsonl.gz)."""

import argparse
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from agspec_core import _native
from agspec_core.offline import logs
from agspec_core.offline.replay.lab import Lab
from agspec_core.offline.replay.player import Player
from agspec_core.offline.trajectory import Episode, tokenize
from agspec_core.text.tokenizer import Caching, Tokenizer, load_tokenizer

T = TypeVar("T")


def folders(text: str) -> list[Path]:
    """Returns the workloads in the folder named `text`. This function serves as an argparse type."""
    found = sorted(path.parent for path in Path(text).glob("*/eval.jsonl.gz"))
    if not found:
        raise argparse.ArgumentTypeError(f"no folder in {text} has an eval.jsonl.gz; see docs/benchmarks.md")
    return found


@functools.cache
def tokenizer() -> Tokenizer:
    return Caching(load_tokenizer("tekken"))


def episodes(path: Path, using: Tokenizer | None = None) -> list[Episode]:
    """Returns the file's logged sessions as tokens."""
    return [tokenize(trajectory, using or tokenizer()) for trajectory in logs.read(path)]


def history(folder: Path, using: Tokenizer | None = None) -> list[Episode]:
    path = folder / "history.jsonl.gz"
    return episodes(path, using) if path.exists() else []


def pooled(paths: Sequence[Path], using: Tokenizer) -> tuple[list[Episode], list[Episode]]:
    """Returns the sessions of several workloads or files, interleaved, and all their histories."""
    pools = [episodes(path / "eval.jsonl.gz" if path.is_dir() else path, using) for path in paths]
    past = [each for path in paths if path.is_dir() for each in history(path, using)]
    return list(filter(None, itertools.chain(*itertools.zip_longest(*pools)))), past


def lab(folder: Path, index_kind: _native.IndexKind = _native.IndexKind.sam) -> Lab:
    return Lab(Player(tokenizer(), index_kind), episodes(folder / "eval.jsonl.gz"), history(folder))


def for_each(function: Callable[[Path], T], workloads: Sequence[Path]) -> dict[str, T]:
    """Returns the function's result by workload name. The largest starts first, so that the cores finish together."""
    order = sorted(workloads, key=lambda folder: -(folder / "eval.jsonl.gz").stat().st_size)
    cores = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(min(len(order), cores), multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(order, pool.map(function, order), strict=True))
    return {folder.name: results[folder] for folder in workloads}
