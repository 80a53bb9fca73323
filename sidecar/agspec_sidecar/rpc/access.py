"""Guards the sidecar's TCP address with TLS and a bearer token, which only a loopback address may do without."""

import hmac
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from agspec_proto.endpoints import AddressError, is_loopback, split_address
from agspec_proto.files.text import FileError, read_text

_MIN_TOKEN_CHARS = 16
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"  # A load balancer's health check has no token.


@dataclass(frozen=True)
class Tcp:
    address: str
    tls_cert: Path | None = None
    tls_key: Path | None = None
    token_file: Path | None = None

    def __post_init__(self) -> None:
        split_address(self.address)
        if bool(self.tls_cert) != bool(self.tls_key):
            raise AddressError("--tls-cert and --tls-key go together")
        if not (is_loopback(self.address) or (self.tls_cert and self.token_file)):
            raise AddressError(f"{self.address} is not a loopback address; pass --tls-cert, --tls-key and --token-file")

    def credentials(self) -> grpc.ServerCredentials | None:
        if not (self.tls_cert and self.tls_key):
            return None
        key = read_text(self.tls_key).encode()
        certificate = read_text(self.tls_cert).encode()
        try:  # Given a bad certificate, gRPC would only say that it cannot listen.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise FileError(self.tls_cert, f"is not a PEM certificate whose plain key is {self.tls_key}") from error
        return grpc.ssl_server_credentials([(key, certificate)])

    def interceptors(self) -> list[grpc.ServerInterceptor]:
        if self.token_file is None:
            return []
        token = read_text(self.token_file).strip()
        if len(token) < _MIN_TOKEN_CHARS or not (token.isascii() and token.isprintable()):
            raise FileError(self.token_file, f"a token must be one line of {_MIN_TOKEN_CHARS} or more ASCII characters")
        return [_TokenCheck(f"Bearer {token}".encode())]


class _TokenCheck(grpc.ServerInterceptor):
    def __init__(self, expected: bytes) -> None:
        self._expected = expected

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if hmac.compare_digest(given.encode(), self._expected) or handler_call_details.method == _HEALTH_CHECK:
            return continuation(handler_call_details)

        def refuse(_: Any, context: grpc.ServicerContext) -> Any:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong; set AGSPEC_TOKEN")

        return grpc.stream_stream_rpc_method_handler(refuse)
