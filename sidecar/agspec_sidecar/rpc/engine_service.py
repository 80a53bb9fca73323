"""Implements EngineService. Each call is documented in engine.proto.

A `secret` is the random string that names a session, which is one agent run. The `lane` is a plain Unix socket that
serves steps faster than gRPC.
"""

import itertools
import secrets
import threading
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import grpc
import structlog

from agspec_core import _native
from agspec_core.corpora.workspace import member_bit
from agspec_core.policies.profile import Profile
from agspec_core.policies.roles import role_name
from agspec_core.text.token_traits import token_traits
from agspec_core.text.tokenizer import Tokenizer, TokenizerError
from agspec_proto import lane, setups
from agspec_proto.lineage.offers import Offers
from agspec_proto.tags import DOCTOR_ROLE
from agspec_proto.v1 import engine_pb2 as pb
from agspec_proto.v1.engine_pb2_grpc import EngineServiceServicer
from agspec_sidecar.observability.speedups import Speedups
from agspec_sidecar.observability.status import status
from agspec_sidecar.store.intake import Intake
from agspec_sidecar.store.sessions import Key, Sessions
from agspec_sidecar.store.switch import Switch
from agspec_sidecar.store.tokenizer_slot import TokenizerSlot

_MAX_ROLE_CHARS = 64
_MAX_UNLEASED = 256
_MAX_SETUP_ITEMS = 4096
_MAX_REASON_CHARS = 500
_RESPELLING_WAIT_S = 0.008  # Most models take longer than this for a step.

log = structlog.get_logger()


class EngineService(EngineServiceServicer):
    def __init__(
        self,
        sessions: Sessions,
        tokenizers: TokenizerSlot,
        intake: Intake,
        copies: _native.CopyQueue,
        policy: _native.Policy,
        profile: Profile | None,
        lane_path: Path,
        switch: Switch,
    ) -> None:
        self.batches: dict[int, _native.Batch] = {}
        """Each engine id has a batch of running requests."""
        self.corpus_error = ""
        self.shares_replies = False
        self.speedups = Speedups(policy, sessions.clock)
        self._setups: dict[int, pb.EngineSetup] = {}
        self._sessions = sessions
        self._tokenizers = tokenizers
        self._intake = intake
        self._copies = copies
        self._offers = Offers()
        self._refusal = ""
        self._unleased: dict[int, None] = {}  # These engines have not opened a `Step` stream. The oldest is first.
        self._policy = policy
        self._profile = profile
        self._lane_path = lane_path
        self._switch = switch
        self._tokenizer_in_use = False
        self._use_tokenizer()

    def RegisterEngine(
        self, request: pb.RegisterEngineRequest, context: grpc.ServicerContext
    ) -> pb.RegisterEngineResponse:
        if request.lane_version not in (0, lane.VERSION):
            self._refuse(lane.MISMATCH, context)
        try:
            self._tokenizers.learn(request)
        except TokenizerError as error:
            self._refuse(f"wrong tokenizer: {error}", context)
        self._refusal = ""
        self._use_tokenizer()
        if self._profile:
            self._profile.apply(self._policy, request.model)

        # An engine is forgotten when its stream ends. Some never open one, so the oldest of those gives way.
        if len(self._unleased) >= _MAX_UNLEASED:
            self._forget(next(iter(self._unleased)))
        engine_id = secrets.randbits(64)
        self.batches[engine_id] = _native.Batch(
            self._policy,
            request.setup.graph_sizes[:_MAX_SETUP_ITEMS],
            request.setup.uniform_lens[:_MAX_SETUP_ITEMS],
            list(map(_timing, request.setup.timings[:_MAX_SETUP_ITEMS])),
            self._copies,
        )
        if request.HasField("setup"):
            self._setups[engine_id] = _shown(request.setup)
            self.speedups.competes_for_cores |= request.setup.runs_on_cpu
        self._unleased[engine_id] = None
        lane_path = str(self._lane_path) if request.lane_version else ""
        log.info("engine_registered", engine=f"{engine_id:016x}", fast_lane=bool(lane_path))
        return pb.RegisterEngineResponse(
            engine_id=engine_id, lane_path=lane_path, merges=True, lane_version=lane.VERSION
        )

    def StartRequest(self, request: pb.StartRequestRequest, context: grpc.ServicerContext) -> pb.StartRequestResponse:
        batch = self._batch(request.engine_id, context)
        key = Key(request.secret, request.cache_salt)
        try:
            prompt = array("I", request.prompt)
            admitted = self._sessions.admit_request(
                key,
                request.group,
                len(prompt),
                is_first_call=request.is_first_call,
                is_counted=request.role != DOCTOR_ROLE,
            )
            prompt_end = prompt[len(prompt) - admitted.prompt_len :]
            role = _role(request.role)
            batch.start(request.request_id, admitted.live_index, role, prompt_end, admitted.member_bit, admitted.usage)
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the prompt is not 32-bit token ids: {error}")
        if session := self._sessions.find(key):
            self._intake.revive(session)
        return pb.StartRequestResponse()

    def Step(
        self, request_iterator: Iterator[pb.StepRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.StepResponse]:
        first = next(request_iterator, None)
        if first is None:
            return
        batch = self._batch(first.engine_id, context)
        self._unleased.pop(first.engine_id, None)
        if not context.add_callback(lambda: self._forget(first.engine_id)):
            self._forget(first.engine_id)  # The stream has already ended.
        for request in itertools.chain([first], request_iterator):
            try:
                yield _step(batch, request)
            except ValueError as error:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            batch.run_deferred()
            # A thread re-indexes text that a reply copies with other escapes or indentation. The next step would share
            # the GIL with that respelling, and be slowed without gaining from it.
            self._copies.wait_until_idle(_RESPELLING_WAIT_S)

    def DraftText(self, request: pb.DraftTextRequest, context: grpc.ServicerContext) -> pb.DraftTextResponse:
        tokenizer = self._tokenizers.tokenizer
        if tokenizer is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "no tokenizer yet: start an engine, or pass --tokenizer")
        session = self._sessions.find(Key(request.secret))
        if session is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "no session has this secret")
        index = session.store.index
        role = _role(request.role)
        index.salt_hash = session.salt_hash or 0
        draft = self._policy.propose(index, tokenizer.encode(request.context), role, member_bit(session.member))
        return pb.DraftTextResponse(
            text=tokenizer.decode(draft.tokens),
            tokens=draft.tokens,
            match_len=draft.match_len,
            corpus=pb.Corpus.ValueType(draft.corpus),
            form=pb.Form.ValueType(draft.form),
        )

    def GetStatus(self, request: pb.GetStatusRequest, context: grpc.ServicerContext) -> pb.GetStatusResponse:
        return self.status()

    def status(self) -> pb.GetStatusResponse:
        reply = status(self._sessions, self._policy, list(self.batches.values()))
        reply.has_tokenizer = self._tokenizers.tokenizer is not None
        reply.engine_refusal = self._refusal
        reply.corpus_error = self.corpus_error
        reply.shares_replies = self.shares_replies
        reply.speedup.CopyFrom(self.speedups.overall())
        reply.recent_speedup.CopyFrom(self.speedups.recent())
        reply.engine_setups.extend(list(self._setups.values()))
        return reply

    def SetDrafting(self, request: pb.SetDraftingRequest, context: grpc.ServicerContext) -> pb.SetDraftingResponse:
        self._switch.set(request.drafting)
        log.info("drafting_switched", drafting=request.drafting)
        return pb.SetDraftingResponse()

    def OfferSession(self, request: pb.OfferSessionRequest, context: grpc.ServicerContext) -> pb.OfferSessionResponse:
        self._offers.offer(request.secret, request.proofs, request.prompt_ends)
        return pb.OfferSessionResponse()

    def ClaimSession(self, request: pb.ClaimSessionRequest, context: grpc.ServicerContext) -> pb.ClaimSessionResponse:
        return pb.ClaimSessionResponse(secret=self._offers.claim(request.proofs))

    def ListPromptEnds(
        self, request: pb.ListPromptEndsRequest, context: grpc.ServicerContext
    ) -> pb.ListPromptEndsResponse:
        return pb.ListPromptEndsResponse(prompt_ends=self._offers.prompt_ends())

    def _refuse(self, reason: str, context: grpc.ServicerContext) -> None:
        self._refusal = reason
        log.error("engine_refused", reason=reason)
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)

    def _batch(self, engine_id: int, context: grpc.ServicerContext) -> _native.Batch:
        batch = self.batches.get(engine_id)
        if batch is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "unknown engine id; call RegisterEngine again")
        return batch

    def _forget(self, engine_id: int) -> None:
        self._unleased.pop(engine_id, None)
        self._setups.pop(engine_id, None)
        if self.batches.pop(engine_id, None):
            log.info("engine_left", engine=f"{engine_id:016x}")

    def _use_tokenizer(self) -> None:
        tokenizer = self._tokenizers.tokenizer
        if tokenizer and not self._tokenizer_in_use:
            self._tokenizer_in_use = True
            threading.Thread(target=self._catch_up, args=(tokenizer,), name="backlog", daemon=True).start()

    def _catch_up(self, tokenizer: Tokenizer) -> None:
        for session in self._sessions.all():
            self._intake.index_pending(session, tokenizer)
        if isinstance(self._policy, _native.AdaptivePolicy):
            self._policy.set_traits(*token_traits(tokenizer))
        log.info("tokenizer_ready")


def _role(name: str) -> str:
    return role_name(name[:_MAX_ROLE_CHARS])


def _shown(setup: pb.EngineSetup) -> pb.EngineSetup:
    """Returns a copy of bounded size, since the original would keep the registration and its tokenizer alive."""
    fields: dict[str, Any] = {
        name: value[:_MAX_REASON_CHARS] if isinstance(value, str) else value
        for name, value in setups.shown_fields(setup).items()
    }
    return pb.EngineSetup(**fields)


def _timing(timing: pb.StepTiming) -> list[int]:
    return [getattr(timing, name) for name in lane.Timing._fields]


def _step(batch: _native.Batch, request: pb.StepRequest) -> pb.StepResponse:
    # A slice of a repeated field is a list, which converts several times faster than the field.
    drafts = batch.step(
        request_ids=request.request_ids[:],
        offsets=request.offsets[:],
        token_counts=request.token_counts[:],
        verified_lens=request.verified_lens[:],
        max_draft_lens=request.max_draft_lens[:],
        finished=request.finished[:],
        tokens=request.tokens[:],
        late_steps=request.late_steps,
        draft_budget=request.draft_budget,
        timing=_timing(request.timing),
        proposal_lens=request.proposal_lens[:],
        proposals=request.proposals[:],
        drafter_accepted_tokens=request.drafter_accepted_tokens,
        gain=[getattr(request.gain, name) for name in lane.Gain._fields],
        defers=True,
    )
    return pb.StepResponse(
        step=request.step,
        draft_lens=drafts.draft_lens,
        match_lens=drafts.match_lens,
        corpora=cast(Any, drafts.corpora),
        forms=cast(Any, drafts.forms),
        tokens=drafts.tokens,
        lost_request_ids=drafts.lost_request_ids,
        chances=drafts.chances,
    )
