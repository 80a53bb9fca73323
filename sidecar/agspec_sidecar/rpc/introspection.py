"""gRPC's standard health and reflection services.

The official packages cannot be dependencies: grpcio-reflection and grpcio-health-checking 1.86 demand protobuf 7.35,
so installing AgSpec would move aider's pin (6.33) and OpenHands' (5.29).
So `standard/` declares the few messages, and `make proto` compiles their descriptors. They get a pool of their own,
as the official packages may be in the same process.
"""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor import FileDescriptor

HEALTH = "grpc.health.v1.Health"

_DESCRIPTORS = descriptor_pb2.FileDescriptorSet.FromString(
    Path(__file__).with_name("standard").joinpath("descriptors.binpb").read_bytes()
)
_MESSAGES: dict[str, Any] = message_factory.GetMessages(_DESCRIPTORS.file)
_Check, _State = _MESSAGES["grpc.health.v1.HealthCheckRequest"], _MESSAGES["grpc.health.v1.HealthCheckResponse"]
_List, _States = _MESSAGES["grpc.health.v1.HealthListRequest"], _MESSAGES["grpc.health.v1.HealthListResponse"]
_Ask, _Answer = _MESSAGES["reflection.Request"], _MESSAGES["reflection.Response"]


def add_introspection(server: grpc.Server, service: Any) -> None:
    """`service` is the descriptor of the one service that `server` has besides."""
    known = ("", service.full_name)

    def check_health(request: Any, context: grpc.ServicerContext) -> Any:
        if request.service not in known:
            context.abort(grpc.StatusCode.NOT_FOUND, "this socket does not serve that")
        return _State(status="SERVING")

    def list_health(request: Any, context: grpc.ServicerContext) -> Any:
        return _States(statuses={name: _State(status="SERVING") for name in known})

    def watch_health(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        ended = threading.Event()
        yield _State(status="SERVING" if request.service in known else "SERVICE_UNKNOWN")
        if context.add_callback(ended.set):
            ended.wait()

    def reflect(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        for request in requests:
            found = _reflection(request, [service.file, _Check.DESCRIPTOR.file], [service.full_name, HEALTH])
            yield _Answer(valid_host=request.host, original_request=request, **found)

    health: dict[str, Any] = {
        "Check": grpc.unary_unary_rpc_method_handler(check_health, _Check.FromString, _State.SerializeToString),
        "List": grpc.unary_unary_rpc_method_handler(list_health, _List.FromString, _States.SerializeToString),
        "Watch": grpc.unary_stream_rpc_method_handler(watch_health, _Check.FromString, _State.SerializeToString),
    }
    reflection: dict[str, Any] = {
        "ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(
            reflect, _Ask.FromString, _Answer.SerializeToString
        )
    }
    handlers = {HEALTH: health} | {f"grpc.reflection.{each}.ServerReflection": reflection for each in ("v1", "v1alpha")}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*each) for each in handlers.items()])


def _reflection(request: Any, files: Sequence[FileDescriptor], services: Sequence[str]) -> dict[str, Any]:
    if request.HasField("list_services"):
        return {"services": {"services": [{"name": name} for name in services]}}
    for file in files:
        names = (*file.services_by_name, *file.message_types_by_name, *file.enum_types_by_name)
        if request.file == file.name or any(f"{request.symbol}.".startswith(f"{file.package}.{n}.") for n in names):
            return {"files": {"descriptors": [file.serialized_pb]}}
    return {"error": {"code": grpc.StatusCode.NOT_FOUND.value[0], "message": "not found"}}
