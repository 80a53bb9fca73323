"""The vLLM plugin. docs/vllm.md has the flags that name its classes."""

import atexit
import contextlib
import os
import secrets
import shutil
import tempfile
from typing import Any

from agspec_adapters.vllm.metrics import FOLDER_VARIABLE
from agspec_adapters.vllm.setup import options
from agspec_adapters.vllm.setup.flags import METHOD

__all__ = ["engine_arguments"]


def engine_arguments(**yours: Any) -> dict[str, Any]:
    """Take the keyword arguments of `vllm.LLM` or `AsyncEngineArgs`, and return them with AgSpec's merged in.

    Pass `model` too: the draft width is chosen from its configuration. No weights are loaded, and `yours`
    is not changed. ValueError: AgSpec cannot work with these arguments, for the reason in the message.
    """
    from agspec_adapters.vllm.setup.arguments import merge  # Every vLLM process imports this module.

    return merge(yours)


def register() -> None:
    """vLLM's entry point. It runs in every vLLM process, with or without AgSpec's flags."""
    if FOLDER_VARIABLE not in os.environ:  # The server's first process. Nothing is created unless AgSpec runs.
        folder = os.environ[FOLDER_VARIABLE] = f"{tempfile.gettempdir()}/agspec-failures-{secrets.token_hex(8)}"
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with contextlib.suppress(ImportError, AttributeError):  # On a release that has moved them, `hooks` says so.
        options.accept_all()
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:
        return  # Before 0.34, `custom_class` needs no registration.
    register_speculative_method(METHOD, "agspec_adapters.vllm.setup.method.Config")
