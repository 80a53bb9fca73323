"""Serves agents, which name their session by a random secret. Each call is documented in sessions.proto."""

from collections.abc import Iterator
from typing import Any

import grpc
import structlog

from agspec_core.text.forms import forms_for
from agspec_proto.tags import is_secret, session_id
from agspec_proto.v1 import sessions_pb2 as pb
from agspec_proto.v1.sessions_pb2_grpc import SessionServiceServicer
from agspec_sidecar.store.intake import Intake
from agspec_sidecar.store.limits import LimitError
from agspec_sidecar.store.sessions import Key, Session, SessionClosedError, Sessions
from agspec_sidecar.store.text_store import Event
from agspec_sidecar.store.tokenizer_slot import TokenizerSlot

log = structlog.get_logger()


class SessionService(SessionServiceServicer):
    def __init__(self, sessions: Sessions, tokenizers: TokenizerSlot, intake: Intake) -> None:
        self._sessions = sessions
        self._tokenizers = tokenizers
        self._intake = intake

    def OpenSession(self, request: pb.OpenSessionRequest, context: grpc.ServicerContext) -> pb.OpenSessionResponse:
        if not is_secret(request.secret):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a secret must have 16 to 256 characters")
        if request.group and not is_secret(request.group):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a group is a secret, and must have 16 to 256 characters")
        # Forms are the spellings in which files are indexed, to match how the model will write them.
        forms = forms_for(
            diffs=request.edit_format == pb.EDIT_FORMAT_DIFF,
            json_tool_calls=request.tool_call_format == pb.TOOL_CALL_FORMAT_JSON,
        )
        try:
            needs_text = self._sessions.open(_key(request), request.group, forms)
        except SessionClosedError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except LimitError as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        session = self._sessions.find(_key(request)) if request.tool_parser else None
        if session:
            session.tool_parser = request.tool_parser[:64]
        return pb.OpenSessionResponse(session_id=session_id(request.secret), needs_text=needs_text)

    def StreamEvents(
        self, request_iterator: Iterator[pb.StreamEventsRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.StreamEventsResponse]:
        names: set[str] = set()
        try:
            for request in request_iterator:
                yield self._take(request, context, names)
        finally:
            for name in names:
                self._sessions.remove_sender(name, context.cancel)

    def WaitIndexed(self, request: pb.WaitIndexedRequest, context: grpc.ServicerContext) -> pb.WaitIndexedResponse:
        session = self._open_session(Key(request.secret), context)
        while session.store.has_pending() and context.is_active():
            if tokenizer := self._tokenizers.wait(timeout_s=0.25):
                self._intake.index_pending(session, tokenizer)
                break
        return pb.WaitIndexedResponse(indexed_tokens=session.store.token_count)

    def GetSession(self, request: pb.GetSessionRequest, context: grpc.ServicerContext) -> pb.GetSessionResponse:
        # Asking must not keep a session alive. The epoch changes when the session loses its text, as by an eviction.
        session = self._sessions.peek(request.secret)
        if session is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "no session has this secret")
        return pb.GetSessionResponse(
            epoch=session.used_epoch,
            requests=session.requests,
            output_tokens=session.usage.output_tokens,
            accepted_tokens=session.usage.accepted_tokens,
        )

    def CloseSession(self, request: pb.CloseSessionRequest, context: grpc.ServicerContext) -> pb.CloseSessionResponse:
        self._sessions.close(request.secret)
        return pb.CloseSessionResponse()

    # The session is local to this method, so that an idle stream keeps no closed session alive.
    def _take(
        self, request: pb.StreamEventsRequest, context: grpc.ServicerContext, names: set[str]
    ) -> pb.StreamEventsResponse:
        session = self._open_session(_key(request), context)
        names.add(session.name)
        self._sessions.add_sender(session, context.cancel)  # An eviction cancels the stream, so the client resends.
        kind: Any = request.WhichOneof("event")
        if kind is None:
            return pb.StreamEventsResponse(refusal="the message holds no event that this sidecar knows")
        event = Event(kind, **{field.name: value for field, value in getattr(request, kind).ListFields()})
        request.ClearField(kind)  # The stream holds its last message until the next.
        try:
            self._intake.take(session, event)
        except LimitError as error:
            if not session.has_refused:
                log.warning("event_refused", session=session.name, reason=str(error))
            session.has_refused = True
            return pb.StreamEventsResponse(refusal=str(error))
        return pb.StreamEventsResponse()

    def _open_session(self, key: Key, context: grpc.ServicerContext) -> Session:
        session = self._sessions.find(key)
        if session is None or not session.is_open:
            context.abort(grpc.StatusCode.NOT_FOUND, "no open session has this secret; call OpenSession first")
        return session


def _key(request: pb.OpenSessionRequest | pb.StreamEventsRequest) -> Key:
    return Key(request.secret, request.cache_salt if request.HasField("cache_salt") else None)
