"""Puts an engine's set-up into the same words for the engine's log, `status` and `doctor`."""

from agspec_proto.v1.engine_pb2 import EngineSetup

NO_RETRIEVAL = "no retrieval"


def has_given_up(setup: EngineSetup) -> bool:
    """Returns whether the engine runs none of our drafts. Its width does not tell, as a model drafter keeps its own."""
    return NO_RETRIEVAL in setup.stepped_down


def shown_fields(setup: EngineSetup) -> dict[str, str | int]:
    """Returns the fields that people are shown. Repeated fields are left out, as they only serve to price drafts."""
    values = {field.name: getattr(setup, field.name) for field in setup.DESCRIPTOR.fields}
    return {name: value for name, value in values.items() if isinstance(value, str | int)}


def describe(setup: EngineSetup) -> str:
    """Returns a summary. The width is the longest draft, and "stepped down" says what the engine had to give up."""
    parts = (
        ("mode", setup.mode, setup.mode_reason),
        ("width", str(setup.width) if setup.width_reason else setup.width, setup.width_reason),
        ("drafter", setup.drafter, f"{setup.drafter_depth} deep"),
        ("graphs", setup.graphs, setup.graphs_reason),
        ("self-check", setup.self_check, ""),
        ("stepped down:", setup.stepped_down, ""),
    )
    phrases = []
    for name, value, reason in parts:
        if value:
            phrases.append(f"{name} {value} ({reason})" if reason else f"{name} {value}")
    return ", ".join(phrases)


def drafter_advice(setup: EngineSetup) -> str:
    """Returns advice to add a model drafter, which alone helps with prose and new code, or "" if none applies."""
    if setup.unused_drafter:
        return f"this model has an MTP head for prose and new code; add --speculative-config '{setup.unused_drafter}'"
    if setup.mode == "fast" and not setup.drafter:
        return "a model drafter, such as an EAGLE-3 head for this model, would also speed up prose and new code"
    return ""
