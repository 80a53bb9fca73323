"""Gathers the sidecar's counts, which hold no text, for GetStatus and the metrics. engine.proto defines each field."""

from collections.abc import Sequence

from agspec_core import _native
from agspec_proto.v1 import engine_pb2 as pb
from agspec_sidecar.store.memory import resident_bytes
from agspec_sidecar.store.sessions import Session, Sessions

_LISTED_SESSIONS = 1000


def status(sessions: Sessions, policy: _native.Policy, batches: Sequence[_native.Batch]) -> pb.GetStatusResponse:
    live = sessions.all()
    stores = sessions.stores()
    counts = sessions.counts
    steps = policy.step_counts()
    roles = policy.roles()
    shared = policy.shared_size() if isinstance(policy, _native.AdaptivePolicy) else None
    return pb.GetStatusResponse(
        engines=len(batches),
        running_requests=sum(batch.request_count() for batch in batches),
        token_price=max((batch.usual_price() for batch in batches), default=0),
        sessions=len(live),
        indexed_tokens=sum(store.token_count for store in stores),
        index_bytes=sum(store.bytes for store in stores),
        resident_bytes=resident_bytes(),
        memory_limit_bytes=sessions.limits.memory_bytes,
        requests=counts.requests,
        untagged_requests=counts.untagged_requests,
        refused_events=counts.refused_events,
        skipped_files=dict(counts.skipped_files),
        evictions=dict(counts.evictions),
        late_steps=steps.late,
        drafter_accepted_tokens=steps.drafter_accepted,
        retrieval_accepted_tokens=steps.accepted,
        tokens_per_step=1 + (steps.accepted + steps.drafter_accepted) / steps.request_steps
        if steps.request_steps
        else 0,
        decode_seconds=steps.decode_seconds,
        estimated_saved_seconds=steps.saved_seconds,
        shared_tokens=shared.tokens if shared else 0,
        shared_bytes=shared.memory_bytes if shared else 0,
        ignored_groups=dict(counts.ignored_groups),
        drafting=policy.enabled,
        drafts_stopped=next(filter(None, (batch.stop_reason() for batch in batches)), ""),
        recent_sessions=[_describe(session, sessions.clock()) for session in reversed(live[-_LISTED_SESSIONS:])],
        tallies=[
            pb.Tally(
                role=name,
                corpus=pb.Corpus.ValueType(corpus),
                steps=sum(tally.steps for tally in by_form),
                drafted_tokens=sum(tally.drafted for tally in by_form),
                accepted_tokens=sum(tally.accepted for tally in by_form),
            )
            for name, role in roles.items()
            for corpus, by_form in enumerate(role.tallies)
            if any(tally.steps for tally in by_form)
        ],
    )


def _describe(session: Session, now: float) -> pb.SessionStatus:
    return pb.SessionStatus(
        session_id=session.name,
        requests=session.requests,
        events=session.events,
        indexed_tokens=session.store.token_count,
        index_bytes=session.store.bytes,
        idle_seconds=now - session.last_used,
        forms=[pb.Form.ValueType(form) for form in session.forms],
        tool_parser=session.tool_parser,
    )
