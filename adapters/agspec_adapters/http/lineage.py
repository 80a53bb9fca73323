"""Lets a request without a session id continue a session whose every input it contains.

A request *claims* a session while it runs, and *offers* the session again when its response ends. The sidecar keeps
the offers, since a conversation's next request may reach another API server process.
"""

import secrets
import time
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from agspec_adapters.failures import Failures
from agspec_proto.chat.replies import ReplyReader
from agspec_proto.chat.requests import Request
from agspec_proto.endpoints import connect
from agspec_proto.lineage import inputs
from agspec_proto.lineage.randomness import is_unguessable
from agspec_proto.v1 import engine_pb2 as pb
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub

_TIMEOUT_S = 0.5
_PAUSE_S = 10.0  # After a time-out, no call is made for this long, so that a frozen sidecar delays few requests.


class Claim(NamedTuple):
    """A session that one request has to itself until its response has ended."""

    scope: str
    secret: str  # This random string names the session, and lets its holder draft from the session's text.
    is_continued: bool
    request_hash: bytes


class Lineage:
    """This class is thread-safe. Its methods wait for the sidecar, so they belong off the event loop."""

    def __init__(self, engine_socket: Path, failures: Failures) -> None:
        self._socket = engine_socket
        self._failures = failures
        self._stub: EngineServiceStub | None = None
        self._paused_until = 0.0

    def claim(self, scope: str, request: Request) -> Claim:
        """Returns a claim on the session that the request continues, or else on a new session.

        Requests match only within one `scope`, which stands for the caller's API key, cache salt and group.
        """
        # A non-chat prompt has no turns, so it is hashed up to each place at which an earlier prompt ended.
        listed = self._call("ListPromptEnds", pb.ListPromptEndsRequest()) if request.prompts else None
        hashes = inputs.hashes(request, scope, listed.prompt_ends if listed else ())
        answer = self._call("ClaimSession", pb.ClaimSessionRequest(proofs=hashes.earlier)) if hashes.earlier else None
        secret = answer.secret if answer else ""
        return Claim(scope, secret or secrets.token_hex(16), bool(secret), hashes.whole)

    def offer(self, claim: Claim, request: Request, response: ReplyReader) -> None:
        hashes = [claim.request_hash]
        if is_unguessable(response.id):  # vLLM lets a client choose the id, and two may choose the same.
            hashes.append(inputs.response_hash(claim.scope, response.id))
        offer = pb.OfferSessionRequest(secret=claim.secret, proofs=hashes, prompt_ends=inputs.ends_of(request))
        self._call("OfferSession", offer)

    def _call(self, method: str, message: Any) -> Any:
        """Returns the sidecar's response, or None if the sidecar has not answered."""
        if time.monotonic() < self._paused_until:
            return None
        try:
            # Another thread may clear `_stub` at any time.
            stub = self._stub or EngineServiceStub(connect(self._socket))
            self._stub = stub
            return getattr(stub, method)(message, timeout=_TIMEOUT_S)
        except (OSError, grpc.RpcError) as error:
            self._failures.add("conversation not followed", error)
            self._stub = None  # A new channel has no back-off.
            if isinstance(error, grpc.Call) and error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._paused_until = time.monotonic() + _PAUSE_S
            return None
