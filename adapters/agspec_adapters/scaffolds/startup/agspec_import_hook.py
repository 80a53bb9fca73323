"""Installs an agent program's adapter as the program is imported. This module may run in a Python without AgSpec."""

import importlib
import importlib.util
import shlex
import sys
from pathlib import Path
from typing import Any

# Each adapter is installed after a module that has already imported all that the adapter needs.
_ADAPTERS = {
    "minisweagent.agents.default": "mini",
    "sweagent.agent.agents": "sweagent",
    "aider.coders": "aider",
    "openhands.sdk": "openhands",
}


def _install_command() -> str:
    """Returns the command that installs AgSpec's client in this Python.

    Environments of `uv tool` and pipx have no pip of their own, and each holds a file that shows which tool made it.
    """
    environment = Path(sys.prefix)
    name = shlex.quote(environment.name)
    client = "path/to/agspec/client"
    if (environment / "uv-receipt.toml").exists():
        return f"uv tool install {name} --with {client}"
    if (environment / "pipx_metadata.json").exists():
        return f"pipx inject {name} {client}"
    return f"{shlex.quote(sys.executable)} -m pip install {client}"


def _install(adapter: str) -> None:
    try:
        module = importlib.import_module(f"agspec_adapters.{adapter}")
        if hasattr(module, "install"):  # Otherwise the program itself is importing the adapter.
            module.install()
    except Exception as error:
        advice = "" if "agspec_adapters" in sys.modules else f"Add AgSpec's client: {_install_command()}. "
        print(f"agspec: no {adapter} adapter ({error}). {advice}This costs speed only.", file=sys.stderr)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _ADAPTERS:
            return None
        # The name leaves the table while the other finders are asked, or this finder would be asked again.
        adapter = _ADAPTERS.pop(name)
        spec: Any = importlib.util.find_spec(name)
        _ADAPTERS[name] = adapter
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: Any) -> None:
                execute(module)
                if module.__name__ == name and _ADAPTERS.pop(name, None):
                    _install(adapter)

            spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _Finder())
