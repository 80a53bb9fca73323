"""The model server that `doctor` examines."""

import contextlib
import json
from typing import Any

import httpx

from agspec_adapters.client.http_channel import HttpChannel, http_client
from agspec_proto.endpoints import ModelServer

CALL_S = 5.0
_REQUEST_S = 60.0


class Server:
    """Every method raises OSError or ValueError if the server does not give a good answer."""

    def __init__(self, address: ModelServer) -> None:
        self.address = address

    def call(self, route: str, body: dict[str, Any] | None = None, headers: dict[str, str] | None = None) -> Any:
        return json.loads(self.read(route, body, headers))

    def read(self, route: str, body: dict[str, Any] | None = None, headers: dict[str, str] | None = None) -> str:
        try:
            with http_client(self.address) as client:
                verb = "POST" if body else "GET"
                response = client.request(verb, route, json=body, headers=headers, timeout=_REQUEST_S)
        except httpx.HTTPError as error:
            raise ConnectionError(type(error).__name__) from None
        if not response.is_success:
            raise ConnectionError(f"HTTP {response.status_code} {response.reason_phrase}")
        return response.text

    def status(self) -> Any:
        """Returns the part of the sidecar's status that the middleware tells every caller, as JSON."""
        with contextlib.closing(HttpChannel(self.address, "")) as channel:
            return channel.post("GetStatus", {}, CALL_S)
