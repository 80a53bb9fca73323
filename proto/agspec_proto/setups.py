"""An engine's set-up in words, the same for its log, `status` and `doctor`."""

from agspec_proto.v1.engine_pb2 import EngineSetup


def describe(setup: EngineSetup) -> str:
    parts = (
        ("mode", setup.mode, setup.mode_reason),
        ("width", setup.width, setup.width_reason),
        ("drafter", setup.drafter, f"{setup.drafter_depth} deep"),
        ("graphs", setup.graphs, setup.graphs_reason),
    )
    return ", ".join(f"{name} {value}" + (f" ({reason})" if reason else "") for name, value, reason in parts if value)
