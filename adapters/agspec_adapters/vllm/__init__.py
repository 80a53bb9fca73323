"""This package is the vLLM plugin. docs/vllm.md has the flags that name its classes."""

import atexit
import os
import secrets
import shutil
import tempfile
from typing import Any

from agspec_adapters.vllm.metrics import FOLDER_VARIABLE
from agspec_adapters.vllm.setup.flags import METHOD

__all__ = ["engine_arguments"]


def engine_arguments(**yours: Any) -> dict[str, Any]:
    """Take the keyword arguments of `vllm.LLM` or `AsyncEngineArgs`, and return them with AgSpec's merged in.

    Pass `model` too: the draft width is chosen from its configuration. No weights are loaded, and `yours`
    is not changed. Raises ValueError, with the reason, if AgSpec cannot work with these arguments.
    """
    # The import is late, because every vLLM process imports this package.
    from agspec_adapters.vllm.setup.arguments import merge

    return merge(yours)


def register() -> None:
    """vLLM calls this entry point in every one of its processes, with or without AgSpec's flags."""
    if FOLDER_VARIABLE not in os.environ:
        # All processes leave the plugin's metrics in this folder, which is not created unless AgSpec runs.
        folder = f"{tempfile.gettempdir()}/agspec-failures-{secrets.token_hex(8)}"
        os.environ[FOLDER_VARIABLE] = folder
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:
        # Before vLLM 0.34 an API server runs no other code of the plugin's, so its request checks are patched here.
        from agspec_adapters.vllm.patches import request_options

        request_options.accept_all()
        return
    register_speculative_method(METHOD, "agspec_adapters.vllm.method.Config")
