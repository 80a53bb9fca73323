"""Roles are named by clients."""


def role_name(given: str) -> str:
    """It is shown in tables and metrics, so it is one printable line."""
    return "".join(each if each.isprintable() else "\ufffd" for each in given)


def from_version_1(role: str) -> str:
    """In profiles and state files of that version, `sub-agent` may have another spelling."""
    return "sub-agent" if role == "subagent" else role
