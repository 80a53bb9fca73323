"""Cleans up the names that clients give to roles."""


def role_name(given: str) -> str:
    """Returns the name as one printable line, since tables and metrics show it."""
    return "".join(each if each.isprintable() else "\ufffd" for each in given)


def from_version_1(role: str) -> str:
    """Returns today's name for a role. Profiles and state files of version 1 may spell `sub-agent` otherwise."""
    return "sub-agent" if role == "subagent" else role
