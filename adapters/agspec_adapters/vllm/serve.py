"""Runs `vllm serve`, and merges AgSpec's arguments in after vLLM has parsed the user's, however they were spelt."""

import argparse
import dataclasses
import os
import sys

from agspec_adapters.vllm import engine_arguments
from agspec_adapters.vllm.metrics import FOLDER_VARIABLE
from agspec_adapters.vllm.patches import serve_command
from agspec_adapters.vllm.settings import UnsupportedSetupError
from agspec_adapters.vllm.setup.flags import MIDDLEWARE


def merge_into(parsed: argparse.Namespace) -> None:
    from vllm.engine.arg_utils import AsyncEngineArgs

    names = [each.name for each in dataclasses.fields(AsyncEngineArgs) if hasattr(parsed, each.name)]
    yours = {name: getattr(parsed, name) for name in names}
    merged = engine_arguments(**yours | {"model": parsed.model_tag or parsed.model})
    # The arguments that `merged` leaves out have been folded into `speculative_config`, so they become None.
    vars(parsed).update(dict.fromkeys(yours) | merged | {"model": parsed.model})
    parsed.use_replayssm = bool(merged.get("use_replayssm"))
    if MIDDLEWARE not in parsed.middleware:
        parsed.middleware = [*parsed.middleware, MIDDLEWARE]


def merge_or_exit(parsed: argparse.Namespace) -> None:
    try:
        merge_into(parsed)
    except UnsupportedSetupError as error:
        sys.exit(f"error: {error}")


def fit_front_end(parsed: argparse.Namespace) -> None:
    """Drops the middleware if vLLM has chosen its Rust front end. Under `auto`, vLLM takes the Python one unless the
    model or a flag needs Rust.
    """
    from vllm import envs
    from vllm.logger import init_logger

    if getattr(envs, "VLLM_USE_RUST_FRONTEND", False):
        parsed.middleware.remove(MIDDLEWARE)
        init_logger("vllm.agspec").warning(
            "AgSpec: the Rust front end takes no middleware, so only the requests that an adapter tags have sessions."
        )


def main() -> None:
    """Runs vLLM's own command, and steps in between its parsing and its checks."""
    os.environ.pop(FOLDER_VARIABLE, None)  # Servers that inherited one metrics folder would add up their counters.
    from vllm.entrypoints.cli import main as vllm_command

    serve_command.around_validation(before=merge_or_exit, after=fit_front_end)
    sys.argv.insert(1, "serve")
    vllm_command.main()


if __name__ == "__main__":
    main()
