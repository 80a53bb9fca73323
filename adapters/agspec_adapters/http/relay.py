"""Passes agents' session calls from the model server's port to its sidecar. docs/api.md describes the calls."""

import hmac
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc
from google.protobuf import json_format

from agspec_adapters.client.channel import SERVICE
from agspec_proto.endpoints import KEY_PROOF_FIELD, MAX_MESSAGE_BYTES, connect, key_proof
from agspec_proto.settings import Settings
from agspec_proto.v1 import engine_pb2, sessions_pb2
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub
from agspec_proto.v1.sessions_pb2_grpc import SessionServiceStub

MAX_BODY_BYTES = MAX_MESSAGE_BYTES
_MAX_EVENTS = 4096
_THREADS = 8
_TIMEOUT_S = 30.0
_KEY_PROOF_NAME = json.dumps(KEY_PROOF_FIELD).encode()
_KEY_PROOF = re.compile(_KEY_PROOF_NAME + rb'\s{0,99}:\s{0,99}"(\w{64})"')
# These status fields give the engine's health, and totals like those on vLLM's own /metrics. The other fields tell of
# other callers' sessions, so they are not relayed.
_HEALTH = (
    "has_tokenizer",
    "engines",
    "engine_setups",
    "engine_refusal",
    "drafting",
    "drafts_stopped",
    "corpus_error",
    "speedup",
    "recent_speedup",
    "tokens_per_step",
    "running_requests",
    "resident_bytes",
    "memory_limit_bytes",
)
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.FAILED_PRECONDITION: 409,
    grpc.StatusCode.NOT_FOUND: 410,  # A client takes 404 to mean a server without AgSpec.
    grpc.StatusCode.RESOURCE_EXHAUSTED: 409,
}
_UNAVAILABLE = 424  # For a 5xx, a router would take a healthy replica out of service.


class Answer(NamedTuple):
    status: int
    body: dict[str, Any]


def refusal(status: int, cause: str) -> Answer:
    return Answer(status, {"agspec_error": cause})


def _proves_key(raw: bytes, api_keys: Sequence[str]) -> bool:
    """Returns whether the body holds an HMAC made with one of `api_keys`, since a router may drop the headers.

    The body is not parsed, since parsing a large one would hold the interpreter for seconds.
    """
    found = _KEY_PROOF.match(raw, max(0, raw.rfind(_KEY_PROOF_NAME)))
    return found is not None and any(hmac.compare_digest(found[1], key_proof(key).encode()) for key in api_keys)


class Relay:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="agspec-relay")
        """`answer` runs on these threads, since it waits for indexing and must not hold up model requests."""

    def answer(self, method: str, raw: bytes, api_keys: Sequence[str]) -> Answer:
        """Returns the HTTP response to one call. If `api_keys` is not empty, the body must prove one of those keys."""
        if api_keys and not _proves_key(raw, api_keys):
            return refusal(401, "the API key is missing or wrong")
        try:
            if method == "GetStatus":
                return Answer(200, self._health())
            if method not in SERVICE.methods_by_name:
                return refusal(404, f"the methods are {', '.join(SERVICE.methods_by_name)} and GetStatus")
            return Answer(200, self._call(SERVICE.methods_by_name[method], json.loads(raw or b"{}")))
        except (
            ValueError,
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            RecursionError,
            json_format.ParseError,
        ):
            return refusal(400, f"the body is not the JSON of a {method} call")  # The error may quote the body.
        except (grpc.RpcError, OSError) as error:
            if isinstance(error, grpc.Call) and error.code() in _STATUSES:
                return refusal(_STATUSES[error.code()], error.details())
            return refusal(_UNAVAILABLE, "the server's sidecar does not answer")

    def _call(self, method: Any, body: Any) -> dict[str, Any]:
        given = body["messages"] if method.client_streaming else [body]
        if len(given) > _MAX_EVENTS or not all(isinstance(each, dict) for each in given):
            raise ValueError
        kind = getattr(sessions_pb2, method.input_type.name)
        requests = [json_format.ParseDict(each, kind(), ignore_unknown_fields=True) for each in given]
        with connect(self._settings.socket) as channel:  # A new channel has no back-off after a restart.
            call = getattr(SessionServiceStub(channel), method.name)
            if method.client_streaming:
                return {"messages": list(map(json_format.MessageToDict, call(iter(requests), timeout=_TIMEOUT_S)))}
            return json_format.MessageToDict(call(requests[0], timeout=_TIMEOUT_S))

    def _health(self) -> dict[str, Any]:
        with connect(self._settings.engine_address) as channel:
            status = EngineServiceStub(channel).GetStatus(engine_pb2.GetStatusRequest(), timeout=_TIMEOUT_S)
        health = engine_pb2.GetStatusResponse(**{key: getattr(status, key) for key in _HEALTH})
        return json_format.MessageToDict(health) | {
            "sharesReplies": status.shares_replies,
            "recordsConversations": bool(self._settings.record),
            "oneTeam": self._settings.one_team,
        }
