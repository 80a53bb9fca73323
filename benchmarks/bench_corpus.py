"""Build a large global corpus with the real command, and measure its time, memory, size and opening."""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from agspec_cli.processes import python_module
from agspec_core.corpora.global_corpus import CorpusFile

CHARS_PER_TOKEN = 4.3  # The ratio is a little above Tekken's on source code, so that the corpus is not too small.


def gather(folder: Path, tokens: int) -> None:
    """Links the source files of this environment's packages into `folder`, repeating them if they are too few."""
    root = Path(sysconfig.get_path("purelib"))
    files = sorted(
        path for pattern in ("*.py", "*.pyi", "*.h", "*.hpp") for path in root.rglob(pattern) if path.is_file()
    )
    chars = 0
    for number, path in enumerate(itertools.cycle(files)):
        if chars >= tokens * CHARS_PER_TOKEN:
            print(f"{number:,} inputs from {min(number, len(files)):,} distinct files", file=sys.stderr)
            return
        (folder / f"{number}{path.suffix}").symlink_to(path)
        chars += path.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="agspec-") as name:
        sources = Path(name, "sources")
        output = Path(name, "corpus")
        sources.mkdir()
        gather(sources, options.tokens)
        start = time.perf_counter()
        command = ["corpus", "build", str(sources), "--tokenizer", "tekken", "--output", str(output)]
        subprocess.run([*python_module("agspec_cli.main"), *command], check=True)
        build_s = time.perf_counter() - start

        with output.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # The corpus is to be opened cold.
        start = time.perf_counter()
        info = CorpusFile(output).info
        open_s = time.perf_counter() - start
    figures = {
        "tokens": info.tokens,
        "build_s": round(build_s, 1),
        "peak_gib": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20, 2),
        "bytes_per_token": round(info.file_bytes / info.tokens, 2),
        "open_ms": round(open_s * 1000, 2),
    }
    print("\n".join(f"{key:>16}  {value:,}" for key, value in figures.items()))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
