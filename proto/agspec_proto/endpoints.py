"""Where a sidecar listens, and how its clients connect."""

import os
import stat
from pathlib import Path
from urllib.parse import quote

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


def default_folder() -> Path:
    """Independent of the environment, so that a shell, a service and a cron job all agree."""
    return Path(f"/tmp/agspec-{os.getuid()}")


def adapter_socket() -> Path:
    return Path(os.environ.get("AGSPEC_SOCKET") or default_folder() / "sidecar.sock")


def engine_socket(beside: Path | None = None) -> Path:
    if configured := os.environ.get("AGSPEC_ENGINE_SOCKET"):
        return Path(configured)
    socket = beside or adapter_socket()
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


def connect(address: Path | str) -> grpc.Channel:
    """Open a channel to a Unix socket, or to a string `HOST:PORT`. It connects on first use."""
    if isinstance(address, Path):
        check_folder(address)
        address = grpc_target(address)
    return grpc.insecure_channel(address, options=_CHANNEL_OPTIONS)
