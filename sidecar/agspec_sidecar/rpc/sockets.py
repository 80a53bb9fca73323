"""Takes and releases the addresses that a sidecar listens on."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from agspec_proto.endpoints import AddressError, check_folder

_MAX_PATH_BYTES = 107  # Linux's `sockaddr_un` holds no longer path.


@contextlib.contextmanager
def claim(socket: Path) -> Iterator[None]:
    """Keeps other sidecars off a path, and clears the socket that a killed sidecar left there."""
    if len(os.fsencode(socket)) > _MAX_PATH_BYTES:
        raise AddressError(f"{socket} is longer than the {_MAX_PATH_BYTES} bytes of a socket path")
    try:
        socket.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        check_folder(socket)
        if socket.exists() and not socket.is_socket():
            raise AddressError(f"{socket} exists and is not a socket")
        # The lock file stays: removing it would let two sidecars lock two different files.
        lock = os.open(f"{socket}.lock", os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise AddressError(f"cannot listen on {socket}: {error}") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AddressError(f"another sidecar is using {socket}; stop it, or pass --socket") from None
        socket.unlink(missing_ok=True)
        try:
            yield
        finally:
            socket.unlink(missing_ok=True)
    finally:
        os.close(lock)


@contextlib.contextmanager
def owner_only() -> Iterator[None]:
    """Makes sockets that are bound in the block owner-only at once. A later chmod would leave them open until then."""
    previous = os.umask(0o177)
    try:
        yield
    finally:
        os.umask(previous)
