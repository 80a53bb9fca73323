"""Talks to the model server for `doctor`, `status` and `verify`, and explains why a call has failed."""

import contextlib
import json
import os
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import httpx

from agspec_adapters.client.http_channel import HttpChannel, http_client
from agspec_adapters.scaffolds.destination import is_own
from agspec_proto.endpoints import ModelServer, without_password
from agspec_proto.settings import URL_AND_KEY_VARIABLES, Settings

CALL_S = 5.0
_REQUEST_S = 60.0
_PROXY_STATUSES = (403, 407, 502, 503, 504)


class Server:
    """Every method raises OSError or ValueError if the server does not give a good answer."""

    def __init__(self, address: ModelServer, variable: str = "") -> None:
        self.address = address
        self.variable = variable
        """This is the agent's environment variable that gave the URL. It is empty if the user gave the URL."""

    @classmethod
    def named_by(cls, settings: Settings, api_key: str) -> "Server | None":
        """Returns the server in `--url`, or else the user's own one that an agent in this shell would use."""
        if address := settings.model_server(api_key=api_key):
            return cls(address)
        for variable, _ in URL_AND_KEY_VARIABLES:
            url = os.environ.get(variable, "")
            with contextlib.suppress(ValueError):
                address = settings.model_server(url, api_key) if url and is_own(url, settings) else None
                if address:
                    return cls(address, variable)
        return None

    def call(self, route: str, body: dict[str, Any] | None = None, headers: dict[str, str] | None = None) -> Any:
        return json.loads(self.read(route, body, headers))

    def read(self, route: str, body: dict[str, Any] | None = None, headers: dict[str, str] | None = None) -> str:
        try:
            with http_client(self.address) as client:
                verb = "POST" if body else "GET"
                response = client.request(verb, route, json=body, headers=headers, timeout=_REQUEST_S)
        except httpx.HTTPError as error:
            raise ConnectionError(self._cause_of_error(error)) from None
        if not response.is_success:
            raise ConnectionError(self._cause_of_refusal(route, response))
        return response.text

    def model(self) -> Any:
        """Returns the first entry of `/v1/models`. Call this first, as its errors name the usual mistakes."""
        try:
            entry = self.call("/v1/models")["data"][0]
            return entry | {"id": entry["id"]}
        except (ValueError, LookupError, TypeError):
            raise ConnectionError("it does not list its models as vLLM does; check the URL's port and path") from None

    def status(self) -> Any:
        """Returns the part of the sidecar's status that the model server tells every caller, as JSON."""
        with contextlib.closing(HttpChannel(self.address, "")) as channel:
            return channel.post("GetStatus", {}, CALL_S)

    def _cause_of_error(self, error: httpx.HTTPError) -> str:
        if isinstance(error, httpx.LocalProtocolError):  # This error's message would show the key.
            return "the API key has a character that cannot go in a header"
        if isinstance(error, httpx.UnsupportedProtocol):
            return "the URL must start with http:// or https://"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            reason = str(error).partition("verify failed: ")[2].partition(" (_ssl")[0]
            return f"its certificate is not trusted ({reason}); set AGSPEC_TLS_CA to the authority that signed it"
        if "[SSL" in str(error):
            return "it does not speak TLS; use http:// in place of https://"
        if proxy := self._proxy():
            return proxy
        if isinstance(error, httpx.RemoteProtocolError | httpx.ReadError) and self.address.root.startswith("http:"):
            return "it hung up without an answer, as a server with TLS does; try https:// in place of http://"
        if isinstance(error, httpx.TimeoutException):
            return "it did not answer in time"
        return f"nothing answers there ({error}); check the host and the port, and that vLLM has finished starting"

    def _cause_of_refusal(self, route: str, response: httpx.Response) -> str:
        status = f"HTTP {response.status_code} for {route}"
        proxy = self._proxy() if response.status_code in _PROXY_STATUSES else ""
        if proxy:
            return f"{status}, and {proxy}"
        if response.status_code in (401, 403) and self.address.api_key:
            return f"it refuses the API key ({status}); pass the one that vLLM has in --api-key or VLLM_API_KEY"
        if response.status_code in (401, 403):
            return f"it needs an API key, and none was given for this URL ({status}); pass --api-key"
        if response.status_code == 404 and route == "/v1/models":
            return f"it has no such path ({status}); the URL should end in the port, or in /v1"
        return f"{status}: {response.reason_phrase}"

    def _proxy(self) -> str:
        """Returns advice on the proxy that the environment puts before the server, or an empty string if none."""
        url = urlsplit(self.address.root)
        proxies = urllib.request.getproxies()
        proxy = proxies.get(url.scheme) or proxies.get("all")
        if not proxy or urllib.request.proxy_bypass(url.hostname or ""):
            return ""
        return f"the request went to the proxy {without_password(proxy)}; add {url.hostname} to NO_PROXY"
