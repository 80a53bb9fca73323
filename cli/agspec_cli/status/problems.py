"""Finds the problems in the sidecar's status, each with its fix. `agspec status` and `agspec doctor` print them."""

from collections.abc import Iterator

from agspec_proto.lineage.joining import GROUP_ADVICE
from agspec_proto.v1 import engine_pb2 as pb

_STRAY_EVENTS = 3
_STRAY_S = 5.0


def problems(status: pb.GetStatusResponse) -> Iterator[str]:
    # An engine steps down by giving up something that failed, such as CUDA graphs, long drafts or all drafts.
    steps_down = dict.fromkeys(filter(None, (setup.stepped_down for setup in status.engine_setups)))
    for step in steps_down:
        yield f"the engine serves correctly, but has stepped down: {step}; vLLM's log has the details"
    if status.engine_refusal:
        yield status.engine_refusal
    elif not status.engines:
        yield "no engine uses this sidecar; start vLLM with `agspec serve`, with the same AGSPEC_SOCKET"
    elif not status.has_tokenizer and not steps_down:
        yield "the engine has no tokenizer, so files wait; start the sidecar with --tokenizer"
    if not status.drafting:
        yield "drafting is switched off; run `agspec-sidecar drafting on`"
    if status.drafts_stopped:
        yield f"drafts have stopped: {status.drafts_stopped}"
    if status.corpus_error:
        yield status.corpus_error
    if ignored := sum(status.ignored_groups.values()):
        yield f"the group of {ignored} request(s) was ignored; {GROUP_ADVICE}"
    if strays := [each for each in status.recent_sessions if _is_stray(each)]:
        fix = (
            "their requests name no session, so let the field `vllm_xargs` through your gateway"
            if status.untagged_requests
            else "send its requests, with their `vllm_xargs`, and its files to the same replica"
        )
        named = f"{len(strays)} session(s), such as {strays[0].session_id},"
        yield f"{named} sent files here, but this sidecar serves none of their requests; {fix}"


def _is_stray(session: pb.SessionStatus) -> bool:
    """Returns whether an agent has sent files or tool outputs (events), but its model request is overdue."""
    is_due = session.events >= _STRAY_EVENTS or (session.events > 0 and session.idle_seconds > _STRAY_S)
    return is_due and not session.requests
