"""Gets a sidecar's status, on its own machine or through a model server's URL."""

import contextlib
from pathlib import Path
from typing import Any, cast

from google.protobuf import json_format

from agspec_adapters.client.grpc_channel import GrpcChannel
from agspec_cli.server import CALL_S
from agspec_proto.v1 import engine_pb2 as pb


def call_sidecar(engine_socket: Path, method: str, request: Any) -> Any:
    """Returns the answer to a method of the sidecar's EngineService. Raises OSError if no sidecar answers."""
    service = pb.DESCRIPTOR.services_by_name["EngineService"]
    with contextlib.closing(GrpcChannel(engine_socket, "", service)) as channel:
        return channel.call(method, request, CALL_S)


def from_socket(engine_socket: Path) -> pb.GetStatusResponse:
    return cast(pb.GetStatusResponse, call_sidecar(engine_socket, "GetStatus", pb.GetStatusRequest()))


def from_json(answer: Any) -> pb.GetStatusResponse:
    """Returns the status in the JSON that a model server sent. Raises ValueError if the JSON is no status."""
    try:
        return json_format.ParseDict(answer, pb.GetStatusResponse(), ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError) as error:
        raise ValueError("the server's answer is no status") from error
