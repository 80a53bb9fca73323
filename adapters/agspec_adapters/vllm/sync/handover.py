"""In this mode the scheduler registers, and vLLM gives a worker no way to tell it what it found as it started."""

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
    """Empty from a worker on another machine. On the V2 runner, that worker keeps to its findings all the same."""
    with contextlib.suppress(OSError, KeyError):
        return EngineSetup.FromString(_left_at(config).read_bytes())
    return EngineSetup()


def _left_at(config: Any) -> Path:
    return Path(os.environ[FOLDER_VARIABLE], f"{config.instance_id}-{config.parallel_config.data_parallel_index}")
