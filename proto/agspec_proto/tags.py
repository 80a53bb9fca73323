"""Defines how a model request names its session, which is one agent run whose text the request may be drafted from."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

SECRET_KEY = "agspec_secret"
ROLE_KEY = "agspec_role"
GROUP_KEY = "agspec_group"
OFF_KEY = "agspec_off"
_FIRST_CALL_KEY = "agspec_first_call"
CONVERSATION_KEY = "agspec_conversation"
"""This key holds OpenHands' id for the main conversation. A request with another id is a sub-agent's."""

# The middleware reads these headers, for clients that can set headers but not the body.
SECRET_HEADER = "x-agspec-secret"
ROLE_HEADER = "x-agspec-role"
GROUP_HEADER = "x-agspec-group"
OFF_HEADER = "x-agspec-off"
OFF_CACHE_KEY = "agspec-off"
"""A request opts out with this `prompt_cache_key`, a field that gateways pass on every route and vLLM ignores."""
DOCTOR_ROLE = "doctor"
"""The requests of `agspec doctor` have this role, and are neither recorded nor counted."""


class Tags(NamedTuple):
    secret: str = ""
    """This random string both names the session and grants access to its text."""
    role: str = ""
    """The role says which of a run's agents makes the request, such as `main` or `editor`."""
    group: str = ""
    """Sessions that name the same group share all their text."""
    is_first_call: bool = False
    """A conversation's first request has no secret, since AgSpec's HTTP middleware makes one only for the second."""
    cache_salt: str = ""
    """The salt is vLLM's own field, so `as_arguments` leaves it out."""

    @classmethod
    def of(cls, arguments: Mapping[str, object]) -> "Tags":
        """Returns the tags in `arguments`, which is a request's `vllm_xargs`."""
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
    """Returns a name for the session that is safe to log and to route by."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()[:32]
