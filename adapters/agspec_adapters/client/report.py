"""The file in which the sessions under one `agspec wrap` leave their counts, for its last line."""

import os
from pathlib import Path

from agspec_proto.v1.sessions_pb2 import GetSessionResponse

VARIABLE = "_AGSPEC_REPORT"


def add(path: str, counts: GetSessionResponse) -> None:
    """OSError: `wrap` has ended."""
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags & ~os.O_CREAT)) as file:
        file.write(f"{counts.requests} {counts.output_tokens} {counts.accepted_tokens}\n".encode())


def summary(path: Path) -> str:
    rows = [map(int, line.split()) for line in path.read_bytes().splitlines()]
    if not rows:
        return "no sidecar gave counts, so what was saved is not known"
    requests, written, accepted = map(sum, zip(*rows, strict=True))
    if not requests:
        return "no model request reached this run's sessions, so its files saved nothing; try `agspec doctor --url URL`"
    part = accepted / (written or 1)
    return f"drafts wrote {accepted:,} of {written:,} tokens ({part:.0%}), and saved as many decoding steps"
