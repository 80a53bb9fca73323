"""How a model request names its session."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

SECRET_KEY = "agspec_secret"
ROLE_KEY = "agspec_role"
GROUP_KEY = "agspec_group"
OFF_KEY = "agspec_off"
_FIRST_CALL_KEY = "agspec_first_call"
CONVERSATION_KEY = "agspec_conversation"
"""OpenHands' id for the main conversation. A request with another is a sub-agent's."""

# The middleware reads these, for clients that can set headers but not the body.
SECRET_HEADER = "x-agspec-secret"
ROLE_HEADER = "x-agspec-role"
GROUP_HEADER = "x-agspec-group"
OFF_HEADER = "x-agspec-off"
OFF_CACHE_KEY = "agspec-off"
"""As a `prompt_cache_key`, which gateways pass on every route, and vLLM ignores."""
DOCTOR_ROLE = "doctor"
"""That of `agspec doctor`'s requests, which are neither recorded nor counted."""


class Tags(NamedTuple):
    secret: str = ""
    role: str = ""
    group: str = ""
    is_first_call: bool = False
    """The middleware makes a secret only once a conversation goes on."""
    cache_salt: str = ""
    """vLLM's, so it is not among the arguments."""

    @classmethod
    def of(cls, arguments: Mapping[str, object]) -> "Tags":
        """`arguments` is a request's `vllm_xargs`."""
        secret, role, group = (str(arguments.get(key) or "") for key in (SECRET_KEY, ROLE_KEY, GROUP_KEY))
        return cls(secret, role, group, bool(arguments.get(_FIRST_CALL_KEY)))

    def as_arguments(self) -> dict[str, object]:
        keys = SECRET_KEY, ROLE_KEY, GROUP_KEY, _FIRST_CALL_KEY
        return {key: value for key, value in zip(keys, self, strict=False) if value}


def is_off(arguments: Mapping[str, object]) -> bool:
    return str(arguments.get(OFF_KEY, "")).lower() not in ("", "0", "false")


def is_secret(secret: str) -> bool:
    return 16 <= len(secret) <= 256


def session_id(secret: str) -> str:
    """A name for the session that is safe to log and to route by."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()[:32]
