"""Roles are named by clients. These are the names that mean the same."""

_SPELLINGS = {"subagent": "sub-agent"}


def role_name(spelling: str) -> str:
    """It is shown in tables and metrics, so it is one printable line."""
    return "".join(each if each.isprintable() else "\ufffd" for each in _SPELLINGS.get(spelling, spelling))
