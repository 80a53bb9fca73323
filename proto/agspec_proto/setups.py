"""An engine's set-up in words, the same for its log, `status` and `doctor`."""

from agspec_proto.v1.engine_pb2 import EngineSetup


def shown_fields(setup: EngineSetup) -> dict[str, str | int]:
    """The lists are for the cost model."""
    values = {field.name: getattr(setup, field.name) for field in setup.DESCRIPTOR.fields}
    return {name: value for name, value in values.items() if isinstance(value, str | int)}


def describe(setup: EngineSetup) -> str:
    parts = (
        ("mode", setup.mode, setup.mode_reason),
        ("width", str(setup.width) if setup.width_reason else setup.width, setup.width_reason),
        ("drafter", setup.drafter, f"{setup.drafter_depth} deep"),
        ("graphs", setup.graphs, setup.graphs_reason),
        ("self-check", setup.self_check, ""),
        ("stepped down:", setup.stepped_down, ""),
    )
    return ", ".join(f"{name} {value}" + (f" ({reason})" if reason else "") for name, value, reason in parts if value)


def drafter_advice(setup: EngineSetup) -> str:
    """Says how to add a model drafter, which alone helps with prose and new code. Empty if the engine has one."""
    if setup.unused_drafter:
        return f"this model has an MTP head for prose and new code; add --speculative-config '{setup.unused_drafter}'"
    if setup.mode == "fast" and not setup.drafter:
        return "a model drafter, such as an EAGLE-3 head for this model, would also speed up prose and new code"
    return ""
