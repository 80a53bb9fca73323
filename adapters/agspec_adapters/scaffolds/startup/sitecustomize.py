"""`agspec wrap` puts this folder on PYTHONPATH, so that importing a scaffold installs its adapter.

It may run in any Python, with or without AgSpec, and leaves no trace in the environment of that Python's children.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

# Each adapter is installed after a module that has already imported all that it needs.
_ADAPTERS = {
    "minisweagent.agents.default": "mini",
    "sweagent.agent.agents": "sweagent",
    "aider.coders": "aider",
    "openhands.sdk": "openhands",
}


def _install(adapter: str, _: Any) -> None:
    name = f"agspec_adapters.{adapter}"
    try:
        module = importlib.import_module(name)
        if hasattr(module, "install"):  # Otherwise the program itself is importing the adapter.
            module.install()
        # The adapter has sessions of its own. But a Python that the command started does not speak for the command.
        lease = Path(os.environ.get("AGSPEC_FOLDER_LEASE", ""))
        if lease.name == f"lease-{os.getppid()}":
            with contextlib.suppress(OSError), lease.open("r+b") as file:
                file.write(b"given up")
    except Exception as error:
        advice = f"Install AgSpec for {sys.executable}. " if "agspec_adapters" not in sys.modules else ""
        print(f"agspec: no {adapter} adapter ({error}). {advice}This costs speed only.", file=sys.stderr)


def _keep_secret_from_others(httpx: Any) -> None:
    """An SDK takes `wrap`'s headers from the environment even for a client that the program points elsewhere.

    Calls that keep the secret also get the header that routers hash.
    """
    secret, build = os.environ.get("AGSPEC_SECRET"), httpx.Request.__init__
    urls = {"OPENAI_PROJECT_ID": "OPENAI_BASE_URL", "ANTHROPIC_CUSTOM_HEADERS": "ANTHROPIC_BASE_URL"}
    tagged = [url for name, url in urls.items() if secret and secret in os.environ.get(name, "")]
    if not (hosts := {urlsplit(os.environ.get(url, "")).hostname for url in tagged}):
        return

    @functools.wraps(build)
    def build_and_check(request: Any, *args: Any, **kwargs: Any) -> None:
        build(request, *args, **kwargs)
        for header in ("openai-project", "x-agspec-secret"):
            if secret in request.headers.get(header, "") and request.url.host not in hosts:
                del request.headers[header]
            elif secret in request.headers.get(header, "") and (route := os.environ.get("AGSPEC_ROUTE")):
                request.headers.setdefault("x-session-id", route)

    httpx.Request.__init__ = build_and_check


_HOOKS: dict[str, Any] = {name: functools.partial(_install, adapter) for name, adapter in _ADAPTERS.items()}
_HOOKS.update(httpx=_keep_secret_from_others, httpx2=_keep_secret_from_others)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        hook = _HOOKS.pop(name, None)
        spec: Any = importlib.util.find_spec(name) if hook else None
        if hook:
            _HOOKS[name] = hook  # It may only be looking.
        if hook and spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: Any) -> None:
                execute(module)
                if module.__name__ == name and _HOOKS.pop(name, None):
                    hook(module)

            spec.loader.exec_module = execute_and_install
        return spec


def _step_aside() -> None:
    here = str(Path(__file__).parent)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
    if any(rest):
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # The one that this file hides, if any.
    except ImportError:
        sys.modules[__name__] = ours


sys.meta_path.insert(0, _Finder())
_step_aside()
