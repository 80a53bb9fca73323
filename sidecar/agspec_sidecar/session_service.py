"""SessionService of sessions.proto, which documents each call."""

from collections.abc import Iterator

import grpc
import structlog

from agspec_core.forms import forms_for
from agspec_proto.tags import is_secret, session_id
from agspec_proto.v1 import sessions_pb2 as pb
from agspec_proto.v1.sessions_pb2_grpc import SessionServiceServicer
from agspec_sidecar.sessions import Event, EventRefusedError, LiveSession, SessionClosedError, Sessions
from agspec_sidecar.tokenizer_slot import TokenizerSlot

log = structlog.get_logger()

_JSON_TOOL_CALLS = {pb.TOOL_CALL_FORMAT_JSON: True, pb.TOOL_CALL_FORMAT_RAW: False}


class SessionService(SessionServiceServicer):
    def __init__(self, sessions: Sessions, tokenizers: TokenizerSlot) -> None:
        self._sessions = sessions
        self._tokenizers = tokenizers

    def OpenSession(self, request: pb.OpenSessionRequest, context: grpc.ServicerContext) -> pb.OpenSessionResponse:
        if not is_secret(request.secret):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a secret must have 16 to 256 characters")
        if request.group and not is_secret(request.group):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a group is a secret, and must have 16 to 256 characters")
        forms = forms_for(
            diffs=request.edit_format == pb.EDIT_FORMAT_DIFF,
            json_tool_calls=_JSON_TOOL_CALLS.get(request.tool_call_format),
        )
        try:
            self._sessions.open(request.secret, forms, request.group)
        except SessionClosedError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return pb.OpenSessionResponse(session_id=session_id(request.secret))

    def StreamEvents(
        self, request_iterator: Iterator[pb.StreamEventsRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.StreamEventsResponse]:
        for request in request_iterator:
            yield self._take(request, context)

    def WaitIndexed(self, request: pb.WaitIndexedRequest, context: grpc.ServicerContext) -> pb.WaitIndexedResponse:
        session = self._open_session(request.secret, context)
        while session.has_pending() and context.is_active():
            if tokenizer := self._tokenizers.wait(timeout_s=0.25):
                session.index_pending(tokenizer)
        return pb.WaitIndexedResponse(indexed_tokens=session.index.token_count())

    def CloseSession(self, request: pb.CloseSessionRequest, context: grpc.ServicerContext) -> pb.CloseSessionResponse:
        self._sessions.close(request.secret)
        return pb.CloseSessionResponse()

    # Apart from the stream's loop, so that an idle stream keeps no closed session alive.
    def _take(self, request: pb.StreamEventsRequest, context: grpc.ServicerContext) -> pb.StreamEventsResponse:
        session = self._open_session(request.secret, context)
        try:
            session.keep(_event(request))
        except EventRefusedError as error:
            log.warning("event_refused", session=session_id(request.secret), reason=str(error))
            return pb.StreamEventsResponse(refusal=str(error))
        if tokenizer := self._tokenizers.tokenizer:
            session.index_pending(tokenizer)
        return pb.StreamEventsResponse()

    def _open_session(self, secret: str, context: grpc.ServicerContext) -> LiveSession:
        session = self._sessions.find(secret)
        if session is None or session.forms is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "no open session has this secret; call OpenSession first")
        return session


def _event(request: pb.StreamEventsRequest) -> Event:
    if request.HasField("file_opened"):
        return Event(request.file_opened.text, request.file_opened.path)
    if request.HasField("file_edited"):
        return Event(request.file_edited.text, request.file_edited.path)
    if request.HasField("tool_output"):
        return Event(request.tool_output.text, command=request.tool_output.command)
    raise EventRefusedError("the message holds no event that this sidecar knows")
