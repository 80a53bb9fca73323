"""Defines where a sidecar listens, and how its clients connect."""

import hmac
import ipaddress
import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from agspec_proto.errors import UserError

if TYPE_CHECKING:
    import grpc

MAX_MESSAGE_BYTES = 64 << 20  # A tokenizer's definition can take 30 MB.
MAX_EVENT_CHARS = 8 << 20  # A file or tool output of this size fits a message even at four bytes a character.
HTTP_ROUTE = "/v1/agspec/"
"""On the model server's port, a call's path is this prefix and the method's name."""
HTTP_GREETING = {"service": "agspec.v1"}
"""A server with AgSpec answers a GET of `hello`, under `HTTP_ROUTE`, with this body."""
KEY_PROOF_FIELD = "agspec_key_proof"
KEEPALIVE_S = 60  # A peer that vanishes sends nothing, and a NAT forgets a quiet connection.
KEEPALIVE_TIMEOUT_S = 20
MESSAGE_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
_CHANNEL_OPTIONS = [
    *MESSAGE_OPTIONS,
    # An agent's text must not go through a proxy that the environment names for other traffic.
    ("grpc.enable_http_proxy", 0),
    # With a shared pool, a new channel would inherit an old one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
]
TCP_SERVER_OPTIONS = [
    ("grpc.keepalive_time_ms", 1000 * KEEPALIVE_S),
    ("grpc.keepalive_timeout_ms", 1000 * KEEPALIVE_TIMEOUT_S),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]


@dataclass(frozen=True)
class Remote:
    """A sidecar's TCP address, as a client uses it."""

    address: str
    token: str = field(default="", repr=False)
    tls_ca: Path | None = None

    def __str__(self) -> str:
        return self.address


@dataclass(frozen=True)
class ModelServer:
    """A base URL as agents are given it, with or without /v1. The server's middleware relays calls to its sidecar."""

    url: str = field(repr=False)
    api_key: str = field(default="", repr=False)
    tls_ca: Path | None = None

    @property
    def root(self) -> str:
        return self.url.strip().rstrip("/").removesuffix("/v1")

    def __str__(self) -> str:
        return without_password(self.root)


Address = Path | Remote | ModelServer


class AddressError(UserError):
    """The sidecar cannot listen where it was told to."""


def without_password(url: str) -> str:
    """Returns a form that is safe to show, even of a URL that is not valid."""
    return re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise AddressError(f"a TCP address must be HOST:PORT, not {address!r}")
    return host.strip("[]"), int(port)


def _user_id() -> int:
    return int(os.getuid()) if hasattr(os, "getuid") else 0  # Windows has neither `getuid` nor a sidecar.


def default_folder() -> Path:
    """Returns a folder that does not depend on the environment, so that a shell, a service and a cron job all agree."""
    return Path(f"/tmp/agspec-{_user_id()}")


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def metadata(address: Address, routing_id: str = "") -> dict[str, str]:
    """Returns each call's headers. A router sends the call to the replica that gets model requests with the same id."""
    if isinstance(address, Path):
        token = ""
    elif isinstance(address, Remote):
        token = address.token
    else:
        token = address.api_key
    pairs = {"authorization": token and f"Bearer {token}", "x-session-id": routing_id}
    return {name: value for name, value in pairs.items() if value}


def key_proof(api_key: str) -> str:
    """Returns what stands for the key in a call's body, since vLLM's router drops the headers of an unknown path."""
    return hmac.new(api_key.encode(errors="replace"), b"agspec", "sha256").hexdigest()


def engine_socket(socket: Path) -> Path:
    """Returns the default path of the engine's socket, beside `socket`, to which agents connect."""
    return socket.with_name(f"{socket.stem}.engine{socket.suffix}")


def check_folder(socket: Path) -> None:
    """Raises PermissionError if the socket is in the default folder, and others can write to that folder.

    Anyone can create the default folder first, and would then get the text that is sent to the socket.
    """
    if socket.parent != default_folder():
        return
    status = socket.parent.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != _user_id() or status.st_mode & 0o022:
        raise PermissionError(f"{socket.parent} must be a folder that only you can write to")


def grpc_target(socket: Path) -> str:
    return f"unix:{quote(str(socket.absolute()))}"


def connect(socket: Path) -> "grpc.Channel":
    """Returns a channel that connects on first use. Only servers call this, since an agent must not load grpcio."""
    import grpc

    check_folder(socket)
    return grpc.insecure_channel(grpc_target(socket), options=_CHANNEL_OPTIONS)
