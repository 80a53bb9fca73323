"""Accepts engines on the fast lane, a Unix socket that carries steps without gRPC, and hands them to native code."""

import contextlib
import socket
import threading
from collections.abc import Mapping
from pathlib import Path

import structlog

from agspec_core import _native
from agspec_proto import lane
from agspec_sidecar import _lane

_RETRY_S = 1.0

log = structlog.get_logger()


class LaneServer:
    def __init__(self, path: Path, batches: Mapping[int, _native.Batch]) -> None:
        self._batches = batches  # Each engine's id maps to the native state of its running requests.
        self._connections: dict[socket.socket, threading.Thread] = {}
        self._stopped = threading.Event()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        self._acceptor = threading.Thread(target=self._accept, name="lane-accept", daemon=True)
        self._acceptor.start()

    def stop(self) -> None:
        self._stopped.set()
        self._listener.shutdown(socket.SHUT_RDWR)  # Unlike `close`, `shutdown` wakes the thread in `accept`.
        self._acceptor.join()
        self._listener.close()
        for connection, thread in list(self._connections.items()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                if self._stopped.wait(_RETRY_S):
                    return
                log.error("lane_not_accepting", reason=str(error))
                continue
            thread = threading.Thread(target=self._serve, args=(connection,), name="lane", daemon=True)
            self._connections[connection] = thread
            thread.start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection:
                greeting = connection.recv(lane.GREETING.size, socket.MSG_WAITALL)
                if len(greeting) < lane.GREETING.size:
                    return
                batch = self._batches.get(*lane.GREETING.unpack(greeting))
                if batch is None:
                    raise ValueError("unknown engine id")
                _lane.serve(batch, connection.fileno())
        except (OSError, ValueError) as error:
            log.warning("lane_closed", reason=str(error))
        finally:
            del self._connections[connection]
