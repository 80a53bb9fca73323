"""Asks vLLM about the user's flags and hardware. Asking may take a device, so use a separate process."""

import dataclasses
from collections.abc import Sequence
from typing import Any


def gpu_name() -> str:
    """Returns the GPU's name, which is empty if the installed vLLM has no GPU to use."""
    from vllm.platforms import current_platform

    return str(current_platform.get_device_name()) if current_platform.is_cuda_alike() else ""


def parse(model: str, flags: Sequence[str]) -> dict[str, Any]:
    """Returns the engine's arguments that `vllm serve MODEL FLAGS` would set. Bad flags end the process."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm", usage="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    given = vars(parser.parse_args(["serve", model, *flags]))
    defaults = vars(parser.parse_args(["serve", model]))
    names = [each.name for each in dataclasses.fields(EngineArgs)]
    return {name: given[name] for name in names if given.get(name) != defaults.get(name)} | {"model": model}
