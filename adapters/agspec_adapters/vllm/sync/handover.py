"""Passes a worker's start-up findings, such as its longest draft and its graph sizes, to the scheduler in a file.
Without async scheduling the scheduler registers them with the sidecar, and vLLM has no channel for them.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

from agspec_adapters.vllm.metrics import FOLDER_VARIABLE
from agspec_proto.v1.engine_pb2 import EngineSetup


def leave_for_scheduler(config: Any, found: EngineSetup) -> None:
    with contextlib.suppress(OSError, KeyError):
        _left_at(config).parent.mkdir(mode=0o700, exist_ok=True)
        _left_at(config).write_bytes(found.SerializeToString())


def left_by_worker(config: Any) -> EngineSetup:
    """Returns the findings, which are empty if the worker is on another machine. On vLLM's V2 model runner, such a
    worker still enforces the limits that it found.
    """
    with contextlib.suppress(OSError, KeyError):
        return EngineSetup.FromString(_left_at(config).read_bytes())
    return EngineSetup()


def _left_at(config: Any) -> Path:
    return Path(os.environ[FOLDER_VARIABLE], f"{config.instance_id}-{config.parallel_config.data_parallel_index}")
