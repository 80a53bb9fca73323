"""Finds who sent a request, and which session it names, from the keys and ids that clients already send.

A session is one agent run. Its secret is the string that names it, and whoever has that string drafts from its text.
"""

import contextlib
import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from agspec_proto import tags
from agspec_proto.chat.turns import string_at
from agspec_proto.lineage.joining import DEFAULT_RULE, Rule
from agspec_proto.tags import Tags

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)
# Each of these headers is defined as naming one conversation. Fields that only steer a router or a cache are left out,
# as apps share their values among customers. A parent's id comes first, so that sub-agents join their parent.
_ID_HEADERS = ("x-claude-code-session-id", "x-parent-session-id", "x-session-id", "session-id")
_SUB_AGENT_HEADERS = ("x-claude-code-agent-id", "x-parent-session-id", "x-openai-subagent")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def has_key(headers: Mapping[str, str], keys: Sequence[str]) -> bool:
    """Returns whether the headers carry one of `keys`, by vLLM's own rule. A server without keys takes everyone."""
    if not keys:
        return True
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and any(secrets.compare_digest(digest(given), digest(key)) for key in keys)


def opts_out(headers: Mapping[str, str], body: dict[str, Any]) -> bool:
    by_header = tags.is_off({tags.OFF_KEY: headers.get(tags.OFF_HEADER, "")})
    return by_header or string_at(body, "prompt_cache_key").startswith(tags.OFF_CACHE_KEY)


def caller(headers: Mapping[str, str], body: dict[str, Any]) -> str:
    """Returns a hash of the API key and the cache salt. Only requests that agree on both share a session by an id."""
    keys = {headers.get("authorization", "").split(" ", 1)[-1], headers.get("x-api-key", "")}
    return digest(sorted(filter(None, keys)), body.get("cache_salt") or "")


def _given_secret(headers: Mapping[str, str], body: dict[str, Any]) -> str:
    secret = Tags.of(body.get("vllm_xargs") or {}).secret or headers.get(tags.SECRET_HEADER, "")
    return secret if tags.is_secret(secret) else ""


def identify(headers: Mapping[str, str], body: dict[str, Any], rule: Rule = DEFAULT_RULE) -> Tags:
    """Returns the request's session and role. The secret is empty if none was sent, nor an id that `rule` trusts."""
    arguments = body.get("vllm_xargs") or {}
    given = Tags.of(arguments)
    conversation = headers.get("x-litellm-session-id", "")

    secret = _given_secret(headers, body)
    if not secret:
        ids = (
            *map(headers.get, _ID_HEADERS),
            headers.get("session_id"),
            body.get("session_id"),
            arguments.get("session_id"),
            conversation,
            _claude_session(body),
        )
        admitted = (each for each in ids if each and rule.admits_id(str(each)))
        secret = next((digest(caller(headers, body), each) for each in admitted), "")

    is_other_conversation = conversation and arguments.get(tags.CONVERSATION_KEY, conversation) != conversation
    is_child = is_other_conversation or any(map(headers.get, _SUB_AGENT_HEADERS))
    role = given.role or headers.get(tags.ROLE_HEADER) or "main"
    if is_child and role == "main":
        role = "sub-agent"
    group = given.group or headers.get(tags.GROUP_HEADER, "")
    return Tags(secret, role, group, cache_salt=string_at(body, "cache_salt"))


def _uuid(value: object) -> str:
    return value if isinstance(value, str) and _UUID.fullmatch(value) else ""


def _claude_session(body: dict[str, Any]) -> object:
    """Returns the session id inside Claude's `metadata.user_id`. That field alone names a person, not a session."""
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        user = body["metadata"]["user_id"]
        if user.startswith("{"):
            return json.loads(user)["session_id"]
        return _uuid(user.partition("_session_")[2])
    return None
