"""The interface through which an agent sends its files and tool outputs to the sidecar, over gRPC or HTTP."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from google.protobuf.message_factory import GetMessageClass

from agspec_proto.v1 import sessions_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["SessionService"]


class TextLostError(ConnectionError):
    """The sidecar answers, but the session must be opened and its text sent again."""


class Channel(Protocol):
    """Any method may raise. Any thread may use `call` and `interrupt`, but only one thread may use the others."""

    idle_s: float | None
    """The sender must call `send` at least this often, even with no events. None means that there is no such limit."""

    def call(self, method: str, request: Any, timeout_s: float) -> Any: ...

    def listen(self, secret: str, on_end: Callable[[], None]) -> None:
        """Prepares `send` for the session that `secret` names. Once the channel has called `on_end`, `send` raises."""

    def send(self, events: Sequence[pb.StreamEventsRequest]) -> list[str]:
        """Returns a reason for each refused event. An empty call checks that the sidecar has the session's text."""

    def interrupt(self) -> None:
        """Ends a waiting `send`, if the channel is able to."""

    def close(self) -> None: ...


def response_type(method: str, service: Any = SERVICE) -> Any:
    return GetMessageClass(service.methods_by_name[method].output_type)
