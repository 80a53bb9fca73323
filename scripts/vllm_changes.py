"""vllm_changes.py OLD NEW: list which of the functions that the plugin replaces differ between two vLLM releases.

Each release is a version, whose wheel is downloaded, or a folder that holds the package `vllm`. Nothing is imported.
"""

import ast
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

PATCHES = Path(__file__).resolve().parent.parent / "adapters/agspec_adapters/vllm/patches"
Root = Path | zipfile.Path


def replacements() -> Iterator[tuple[str, Path]]:
    """Yields each replaced function as `module:name`, with the file that replaces it."""
    for path in sorted(PATCHES.rglob("*.py")):
        docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
        for name in re.findall(r"^ +(vllm[\w.]*:[\w.]+)$", docstring, re.MULTILINE):
            yield name, path.relative_to(PATCHES)


def code_of(root: Root, name: str) -> str | None:
    """Returns the function's code without its comments and layout, or None if the release lacks it."""
    module, _, qualified_name = name.partition(":")
    stem = module.replace(".", "/")
    files = [each for each in (root / f"{stem}.py", root / f"{stem}/__init__.py") if each.exists()]
    nodes: list[ast.AST] = [ast.parse(each.read_bytes()) for each in files]
    for part in qualified_name.split("."):
        nodes = [child for node in nodes for child in ast.iter_child_nodes(node) if getattr(child, "name", "") == part]
    return ast.unparse(nodes[-1]) if nodes else None


def changes(old: Root, new: Root) -> Iterator[str]:
    for name, patch in replacements():
        new_code = code_of(new, name)
        if new_code != code_of(old, name):
            yield f"{'changed' if new_code else 'gone'}: {name}, which {patch} replaces"


def root_of(release: str, downloads: Path) -> Root:
    if Path(release, "vllm").is_dir():
        return Path(release)
    download = "download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", str(downloads)
    subprocess.run([sys.executable, "-m", "pip", *download, f"vllm=={release}"], check=True)
    return zipfile.Path(next(downloads.iterdir()))


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        old = root_of(sys.argv[1], Path(folder, "old"))
        new = root_of(sys.argv[2], Path(folder, "new"))
        print("\n".join(changes(old, new)) or "None of the replaced functions has changed.")


if __name__ == "__main__":
    main()
