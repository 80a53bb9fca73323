"""What the machine allows this process."""

import contextlib
import os
import sys
from pathlib import Path


def available_memory(root: Path = Path("/")) -> int:
    """The machine's, or the lowest limit of this process's control group and those above it, in either version."""
    if sys.platform == "win32":
        raise NotImplementedError  # Only a sidecar asks.
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for _, controllers, name in (
            line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()
        ):
            group = Path(name.lstrip("/"))
            # A container may see its own group at the top, under whatever name.
            for folder in (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents)):
                texts = (
                    file.read_text().strip()
                    for file in (folder / "memory.max", folder / "memory.limit_in_bytes")
                    if file.exists()
                )
                limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)
