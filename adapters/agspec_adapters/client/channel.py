"""What a sender needs of a way to the sidecar's SessionService."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from google.protobuf.message_factory import GetMessageClass

from agspec_proto.v1 import sessions_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["SessionService"]


class TextLostError(ConnectionError):
    """The sidecar answers, but the session must be opened and its text sent again."""


class Channel(Protocol):
    """Any method may raise. `call` and `interrupt` are for any thread, and the rest for one."""

    idle_s: float | None
    """How long it may go without `send`."""

    def call(self, method: str, request: Any, timeout_s: float) -> Any: ...

    def listen(self, secret: str, on_end: Callable[[], None]) -> None:
        """Before `send`. After `on_end`, `send` raises."""

    def send(self, events: Sequence[pb.StreamEventsRequest]) -> list[str]:
        """Returns why any were refused. With none, it only checks that the session still has its text."""

    def interrupt(self) -> None:
        """Ends a `send` that waits, if it can."""

    def close(self) -> None: ...


def response_type(method: str, service: Any = SERVICE) -> Any:
    return GetMessageClass(service.methods_by_name[method].output_type)
