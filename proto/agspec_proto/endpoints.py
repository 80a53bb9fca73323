"""Where a sidecar listens, and how its clients connect."""

import ipaddress
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from agspec_proto.errors import UserError

if TYPE_CHECKING:
    import grpc

MAX_MESSAGE_BYTES = 64 << 20  # A tokenizer's definition can take 30 MB.
MAX_EVENT_CHARS = 8 << 20  # Fits a message even at four bytes a character.
MESSAGE_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
_CHANNEL_OPTIONS = [
    *MESSAGE_OPTIONS,
    # Live text must not go through a proxy that the environment names for other traffic.
    ("grpc.enable_http_proxy", 0),
    # With a shared pool, a new channel would inherit an old one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
]
# A peer that vanishes sends nothing, and a NAT forgets a quiet connection.
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_TCP_CHANNEL_OPTIONS = [*_CHANNEL_OPTIONS, *_KEEPALIVE]
TCP_SERVER_OPTIONS = [
    *_KEEPALIVE,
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


class AddressError(UserError):
    """The sidecar cannot listen where it was told to."""


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise AddressError(f"a TCP address must be HOST:PORT, not {address!r}")
    return host.strip("[]"), int(port)


def default_folder() -> Path:
    """Independent of the environment, so that a shell, a service and a cron job all agree."""
    return Path(f"/tmp/agspec-{os.getuid()}")


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def metadata(address: Path | Remote, routing_id: str = "") -> tuple[tuple[str, str], ...]:
    """For each call. A router sends it to the replica that gets the model requests with the same id."""
    token = address.token if isinstance(address, Remote) else ""
    pairs = (("authorization", token and f"Bearer {token}"), ("x-session-id", routing_id))
    return tuple(pair for pair in pairs if pair[1])


def engine_socket(socket: Path) -> Path:
    """Its default place, beside the adapters' socket."""
    return socket.with_name(f"{socket.stem}.engine{socket.suffix}")


def check_folder(socket: Path) -> None:
    """Anyone can create the default folder first, and would then get the text sent to it."""
    if socket.parent != default_folder():
        return
    status = socket.parent.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{socket.parent} must be a folder that only you can write to")


def grpc_target(socket: Path) -> str:
    return f"unix:{quote(str(socket.absolute()))}"


def connect(address: Path | Remote) -> "grpc.Channel":
    """The channel connects on first use."""
    import grpc  # The settings import this module, and `--help` must not wait for gRPC.

    if isinstance(address, Path):
        check_folder(address)
        return grpc.insecure_channel(grpc_target(address), options=_CHANNEL_OPTIONS)
    if address.tls_ca or (address.token and not is_loopback(address.address)):
        credentials = grpc.ssl_channel_credentials(address.tls_ca.read_bytes() if address.tls_ca else None)
        return grpc.secure_channel(address.address, credentials, options=_TCP_CHANNEL_OPTIONS)
    return grpc.insecure_channel(address.address, options=_TCP_CHANNEL_OPTIONS)
