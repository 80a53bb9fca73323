"""Finds whether a model call goes to the user's own server.

A vendor's API must not get the secret that grants access to a session's text, and may refuse AgSpec's extra fields.
"""

import ipaddress
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from agspec_proto.endpoints import ModelServer, split_address
from agspec_proto.settings import Settings

_PRIVATE_DOMAINS = (".localhost", ".local", ".localdomain", ".internal", ".lan", ".home.arpa", ".svc", ".test")
_OPENAI_PROVIDERS = {"openai", "text-completion-openai", "custom_openai"}
_COMPATIBLE_PROVIDERS = {*_OPENAI_PROVIDERS, "openai_like", "hosted_vllm", "litellm_proxy"}


def is_own(url: str, settings: Settings) -> bool:
    """Returns whether the URL's host cannot be a public one, or is named in the settings.

    DNS is not asked, since a private link resolves a vendor's name to a private address too.
    """
    host = (urlsplit(url).hostname or "").rstrip(".")
    named = {each.strip().lower() for each in settings.servers.split(",")}
    named.add(urlsplit(settings.url).hostname or "")
    if settings.tcp:
        named.add(split_address(settings.tcp)[0].lower())
    if not host:
        return False
    if host in named:
        return True
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_DOMAINS)


def servers_of(model: str, arguments: Mapping[str, Any]) -> list[ModelServer]:
    """Returns where LiteLLM may send a call with these arguments. An empty URL stands for a vendor's own API."""
    import litellm  # Every scaffold that has an adapter has already loaded LiteLLM.

    given = arguments.get("base_url") or arguments.get("api_base")
    _, provider, found_key, url = litellm.get_llm_provider(model, arguments.get("custom_llm_provider"), given)
    url = url or litellm.api_base or os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE") or ""
    key = arguments.get("api_key") or found_key
    if provider in _OPENAI_PROVIDERS:  # LiteLLM itself sends OpenAI's key to such a provider's URL.
        key = key or litellm.api_key or litellm.openai_key or os.environ.get("OPENAI_API_KEY")
    key = key.get_secret_value() if hasattr(key, "get_secret_value") else key
    servers = [ModelServer(url if provider in _COMPATIBLE_PROVIDERS else "", key or "")]
    for fallback in arguments.get("fallbacks") or ():
        changes = {"model": fallback} if isinstance(fallback, str) else fallback
        servers += servers_of(changes.get("model", model), {**arguments, **changes, "fallbacks": ()})
    return servers
