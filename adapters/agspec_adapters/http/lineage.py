"""Follows conversations that carry no lasting id, by the proofs of `agspec_proto.lineage.proofs`.

The offers are kept in the sidecar, since a conversation's next request may reach another API server process.
While the sidecar does not answer, they are kept here.
"""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from agspec_adapters.failures import Failures
from agspec_proto.chat.replies import ReplyReader
from agspec_proto.chat.requests import Request
from agspec_proto.endpoints import connect
from agspec_proto.lineage import claims
from agspec_proto.lineage.joining import Rule
from agspec_proto.lineage.offers import Offers, Seen, heritage, heritage_of
from agspec_proto.lineage.proofs import proof
from agspec_proto.tags import Tags
from agspec_proto.v1 import engine_pb2 as pb
from agspec_proto.v1.engine_pb2_grpc import EngineServiceStub

_TIMEOUT_S = 0.5
_REST_S = 10.0  # After a time-out, so that a frozen sidecar delays few requests.


@dataclass(frozen=True)
class Claim:
    """The session that the next request may inherit."""

    scope: str
    secret: str
    generation: int = 0
    is_inherited: bool = False
    is_carried: bool = True
    """The request has all that the session holds."""
    ids: Sequence[bytes] = ()
    """The proofs by which it was inherited, if they are random ids."""


class Lineage:
    """Thread-safe. Its calls wait for the sidecar, so they belong off the event loop."""

    def __init__(self, engine_socket: Path, rule: Rule, failures: Failures) -> None:
        self._socket = engine_socket
        self._rule = rule
        self._failures = failures
        self._own = Offers()
        self._ids = Seen()
        self._stub: EngineServiceStub | None = None
        self._rests_until = 0.0

    def claim(self, caller: str, tags: Tags, request: Request) -> Claim | None:
        """`tags.secret` comes from the client's id, if it has one. None: that id has come before, and names a session.

        Some clients make a new id for every request. But a new id may also come again, so its session is not passed on.
        """
        id_mark = proof(tags.secret) if tags.secret else b""
        if id_mark and self._ids.add(id_mark):
            return None
        group = tags.group if self._rule.admits_group(tags.group) else ""
        scope, new_secret = caller + group, secrets.token_hex(16)
        ends = self._own.prompt_ends() if request.prompts else []
        if request.prompts and (listed := self._call("ListPromptEnds", pb.ListPromptEndsRequest())):
            ends += listed.prompt_ends
        claimed = claims.claimed(request, scope, ends)
        offered, matched = self._own.claim(claimed.all())
        if not offered and (id_mark or claimed.all()):
            marks, earlier = ([], []) if id_mark else claims.marks(request, scope)
            asked = pb.ClaimSessionRequest(
                proofs=claimed.all(), marks=marks, earlier_marks=earlier, new_secret=new_secret, id_mark=id_mark
            )
            answer = self._call("ClaimSession", asked) or pb.ClaimSessionResponse()
            if answer.knows_id:
                return None
            offered, matched = answer.secret, set(answer.matched)
        if not offered:
            return Claim(scope, new_secret)
        secret, generation = heritage_of(offered)
        if not self._rule.passes_text(claimed, matched, in_group=bool(group)):
            return Claim(scope, secret, generation + 1, is_inherited=True)
        is_carried, ids = not matched.isdisjoint(claimed.by_whole), list(matched.intersection(claimed.by_id))
        return Claim(scope, secret, generation, is_inherited=True, is_carried=is_carried, ids=ids)

    def offer(self, claim: Claim, request: Request, response: ReplyReader) -> None:
        offered, ends = claims.offered(request, claim.scope, response)
        # After a reply without a call, the last call's id still shows whose conversation it is.
        earlier = () if any(reply.calls for reply in response.replies().values()) else claim.ids
        proofs = [*offered.by_id, *earlier, *(offered.by_whole if claim.is_carried else ()), *offered.by_text]
        offer = pb.OfferSessionRequest(secret=heritage(claim.secret, claim.generation), proofs=proofs, prompt_ends=ends)
        if proofs and self._call("OfferSession", offer) is None:
            self._own.offer(offer.secret, proofs, ends)

    def _call(self, method: str, message: Any) -> Any:
        """None: the sidecar has not taken it."""
        if time.monotonic() < self._rests_until:
            return None
        try:
            stub = self._stub = self._stub or EngineServiceStub(connect(self._socket))
            return getattr(stub, method)(message, timeout=_TIMEOUT_S)
        except (OSError, grpc.RpcError) as error:
            self._failures.add("conversations are followed only within this process", error)
            self._stub = None  # A new channel has no back-off.
            if not isinstance(error, grpc.Call) or error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                return None
            self._rests_until = time.monotonic() + _REST_S
            # It may still take an offer, and one that stood in two places could be claimed twice.
            return pb.OfferSessionResponse() if method == "OfferSession" else None
