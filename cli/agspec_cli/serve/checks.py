"""Catches mistakes that vLLM would report only after its slow imports, at the end of a long traceback."""

import argparse
import errno
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from agspec_core.text import hub
from agspec_proto.errors import UserError


def check(arguments: Sequence[str]) -> None:
    """Raises UserError for a missing model or a port in use. Whatever is not certainly wrong is left to vLLM."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in ("--model", "--host", "--port", "--uds", "--config", "--hf-token", "--headless"):
        parser.add_argument(flag, nargs="?", const="given")
    given, _ = parser.parse_known_args(arguments)
    if given.config:
        return
    model = given.model if arguments[0].startswith("-") else arguments[0]
    if model:
        _check_model(model, asks_hub=not (given.hf_token or os.environ.get("VLLM_USE_MODELSCOPE")))
    port = given.port or "8000"
    if port.isdecimal() and int(port) < 65536 and not (given.uds or given.headless):
        _check_port(given.host or "", int(port))


def _check_model(model: str, *, asks_hub: bool) -> None:
    if ":" in model or Path(model).exists():  # Object stores and GGUF's quantisations are named with a colon.
        return
    if model.startswith(("/", ".", "~")):
        raise UserError(f"there is no model at {model}: no such file or folder")
    if asks_hub and not hub.cached(model, "config.json") and hub.is_missing(model):
        raise UserError(f"{model} is neither a folder nor a model on the hub; if it is private, set HF_TOKEN")


def _check_port(host: str, port: int) -> None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {port} is in use; stop what listens there, or pass another --port") from None
