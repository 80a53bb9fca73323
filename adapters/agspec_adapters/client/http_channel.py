"""Makes the sidecar's calls through the model server's own port. docs/api.md describes the calls."""

import contextlib
import functools
import math
import ssl
import time
from collections.abc import Callable, Sequence
from typing import Any

import httpx
from google.protobuf import json_format

from agspec_adapters.client.channel import TextLostError, response_type
from agspec_proto import endpoints
from agspec_proto.files.screening import reason_to_skip
from agspec_proto.v1 import sessions_pb2 as pb

_CHECK_S = 2.0  # A send first reads the session's epoch if the last reading is older than this.
_SEND_TIMEOUT_S = 60.0
_LEAST_TIMEOUT_S = 5.0  # A laptop may be far from its server.
_NOT_AGSPEC = "it runs without AgSpec's middleware, or a router does not pass that path on"
_BAD_KEY = "the API key is missing or wrong"
_ADVICE = {401: _BAD_KEY, 403: _BAD_KEY, 404: _NOT_AGSPEC, 405: _NOT_AGSPEC}
_tls = functools.cache(ssl.create_default_context)


class TooLargeError(ConnectionError):
    pass


def http_client(server: endpoints.ModelServer, routing_id: str = "") -> httpx.Client:
    """Returns a client that follows no redirect, and takes the proxy that the agent's model calls do."""
    try:
        url = httpx.URL(server.root)
        trusted = _tls(cafile=server.tls_ca)
    except httpx.InvalidURL:  # httpx's message may show a part of the password.
        raise ConnectionError("the URL is not valid") from None
    except OSError as error:
        raise ConnectionError(f"{server.tls_ca} is not a readable PEM certificate") from error
    # httpx logs the URL of each request, so a password is passed apart from the URL.
    login = (url.username, url.password) if url.userinfo else None
    headers = endpoints.metadata(server, routing_id)
    return httpx.Client(base_url=url.copy_with(userinfo=b""), auth=login, headers=headers, verify=trusted)


class HttpChannel:
    """HTTP has no lasting stream, so this polls the session's epoch, which changes if the sidecar loses its text."""

    idle_s: float | None = 15.0  # The caller must call `send` this often, even with no events.

    def __init__(self, server: endpoints.ModelServer, routing_id: str) -> None:
        self._client = http_client(server, routing_id)
        self._proof = {endpoints.KEY_PROOF_FIELD: endpoints.key_proof(server.api_key)}
        self._is_agspec = False
        self._secret = ""
        self._epoch = 0
        self._checked = -math.inf

    def call(self, method: str, request: Any, timeout_s: float) -> Any:
        answer = self.post(method, json_format.MessageToDict(request), timeout_s)
        return json_format.ParseDict(answer, response_type(method)(), ignore_unknown_fields=True)

    def listen(self, secret: str, on_end: Callable[[], None]) -> None:
        self._secret = secret
        self._epoch = self._read_epoch()

    def send(self, events: Sequence[pb.StreamEventsRequest]) -> list[str]:
        # A late answer comes from a busy server, which has lost nothing. The next check will tell.
        with contextlib.suppress(TimeoutError):
            if time.monotonic() > self._checked + _CHECK_S and self._read_epoch() != self._epoch:
                raise TextLostError
        if not events:
            return []
        messages = list(map(_screened, events))
        try:
            answer = self.post("StreamEvents", {"messages": messages}, _SEND_TIMEOUT_S)
        except TooLargeError as error:
            if len(events) == 1:
                return [str(error)]
            return [refusal for event in events for refusal in self.send([event])]
        return [each["refusal"] for each in answer["messages"] if each.get("refusal")]

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        self._client.close()

    def post(self, method: str, body: dict[str, Any], timeout_s: float) -> Any:
        # A server must greet as AgSpec before it gets anything that it could log, or take for a model request.
        if not self._is_agspec and self._request("GET", "hello", None, timeout_s) != endpoints.HTTP_GREETING:
            raise ConnectionError(_NOT_AGSPEC)
        self._is_agspec = True
        return self._request("POST", method, body | self._proof, timeout_s)

    def _request(self, verb: str, method: str, body: dict[str, Any] | None, timeout_s: float) -> Any:
        route = endpoints.HTTP_ROUTE + method
        try:
            response = self._client.request(verb, route, json=body, timeout=max(timeout_s, _LEAST_TIMEOUT_S))
        except httpx.TimeoutException:
            raise TimeoutError("no answer in time") from None
        except httpx.LocalProtocolError:  # httpx's message would show the key.
            raise ConnectionError("the API key cannot go in a header") from None
        except httpx.HTTPError as error:
            raise ConnectionError(str(error) or type(error).__name__) from None
        if response.is_success:
            with contextlib.suppress(ValueError):
                return response.json()
        status = response.status_code
        cause = _ADVICE.get(status, response.reason_phrase)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            cause = response.json()["agspec_error"]
        kind = {410: TextLostError, 413: TooLargeError}.get(status, ConnectionError)
        raise kind(f"HTTP {status} for {route}: {cause}")

    def _read_epoch(self) -> int:
        self._checked = time.monotonic()
        return int(self.call("GetSession", pb.GetSessionRequest(secret=self._secret), _LEAST_TIMEOUT_S).epoch)


def _screened(event: pb.StreamEventsRequest) -> dict[str, Any]:
    """Returns the event as JSON, without the text of a binary or credentials file, which a gateway may log."""
    message = json_format.MessageToDict(event)
    for file in filter(None, map(message.get, ("fileOpened", "fileEdited"))):
        if reason_to_skip(file.get("path", ""), file.get("text", "")):
            file["text"] = ""
    return message
