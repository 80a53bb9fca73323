"""Fetch from conda-forge what this machine lacks: fetch_tools.py FOLDER NAME...

Programs land in FOLDER/bin and libraries in FOLDER/libraries, which the Makefile adds to its search paths.
"""

import asyncio
import ctypes.util
import os
import shutil
import sys
from pathlib import Path

import rattler

PACKAGES = {
    "actionlint": "actionlint=1",
    "clang-format-22": "clang-format=22.1",
    "docker-compose": "docker-compose>=2",
    "grpcurl": "grpcurl=1",
    "libnuma": "libnuma=2",
    "npm": "nodejs=22",
}


async def fetch(folder: Path, names: list[str]) -> None:
    (folder / "libraries").mkdir(parents=True, exist_ok=True)
    missing = [name for name in names if not (shutil.which(name) or ctypes.util.find_library(name.removeprefix("lib")))]
    if not missing:
        return
    wanted = [PACKAGES[name] for name in missing]
    packages = await rattler.solve(["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(packages, folder, show_progress=False)
    # Only libnuma is copied, since conda's own libstdc++ and libgomp must not replace the system's.
    for library in folder.glob("lib/libnuma.so.1"):
        shutil.copy(library, folder / "libraries")


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1]).absolute(), sys.argv[2:]))
    os._exit(0)  # Rattler's threads cannot be stopped, and can crash Python as it shuts down.
