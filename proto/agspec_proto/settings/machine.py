"""Finds how much memory the machine allows this process."""

import contextlib
import os
import sys
from pathlib import Path


def available_memory(root: Path = Path("/")) -> int:
    """Returns the bytes of the machine's memory, or any lower limit of this process's v1 or v2 cgroup or ancestors."""
    if sys.platform == "win32":
        raise NotImplementedError  # Only the sidecar calls this function, and it does not run on Windows.
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            # A container may see its own group at the top, under whatever name.
            for ancestor in (group, *group.parents):
                folder = root / "sys/fs/cgroup" / controllers / ancestor
                files = (folder / "memory.max", folder / "memory.limit_in_bytes")
                texts = [file.read_text().strip() for file in files if file.exists()]
                limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)
