"""How a model request names its session."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

SECRET_KEY = "agspec_secret"
ROLE_KEY = "agspec_role"
GROUP_KEY = "agspec_group"


class Tags(NamedTuple):
    secret: str = ""
    role: str = ""
    group: str = ""

    @classmethod
    def of(cls, arguments: Mapping[str, object]) -> "Tags":
        """`arguments` is a request's `vllm_xargs`."""
        return cls(*(str(arguments.get(key) or "") for key in (SECRET_KEY, ROLE_KEY, GROUP_KEY)))


def is_secret(secret: str) -> bool:
    return 16 <= len(secret) <= 256


def session_id(secret: str) -> str:
    """A name for the session that is safe to log and to route by."""
    return hashlib.sha256(secret.encode()).hexdigest()[:32]
