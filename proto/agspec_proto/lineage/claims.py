"""The proofs with which a request claims a session, and those under which its reply is offered to the next."""

from array import array
from typing import Any

from agspec_proto.chat.replies import ReplyReader
from agspec_proto.chat.requests import Request
from agspec_proto.chat.turns import turns_in
from agspec_proto.lineage import proofs
from agspec_proto.lineage.proofs import PromptEnd, Proofs, proof

_MAX_FOLLOWED = 64  # Conversations or choices of one request.


def claimed(request: Request, caller: str, ends: list[PromptEnd]) -> Proofs:
    """`ends` matters only to a request with `prompts`."""
    if request.previous_response:
        return Proofs([proof(caller, "response", request.previous_response)], [], [])
    found = Proofs([], [], [])
    for text in request.prompts[:_MAX_FOLLOWED]:
        found.by_text.extend(proofs.claimed_by_prompt(caller, text, ends))
    found.by_whole.extend(proof(each) for each in found.by_text)
    for turns in request.conversations[:_MAX_FOLLOWED]:
        if replies := [number for number, turn in enumerate(turns) if turn.role == "assistant"]:
            found.by_id.extend(proofs.claimed_by_id(caller, turns))
            found.by_text.extend(proofs.by_text(caller, turns[: replies[-1]], turns[replies[-1]]))
            if len(request.conversations) == 1:
                found.by_whole.append(proofs.by_whole(caller, _before_last_reply(request), turns[replies[-1]]))
    return found


def marks(request: Request, caller: str) -> tuple[list[bytes], list[bytes]]:
    """The `marks` and `earlier_marks` of ClaimSessionRequest. The second of each is the task alone."""
    turns = request.conversations[0] if request.conversations else []
    replies = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
    if not replies:
        return [], []
    task = proof(caller, "task", proofs.task_of(turns))
    now, earlier = (proof(caller, "turn", turn.text) for turn in (turns[-1], turns[replies[-1] - 1]))
    return [now, task], [earlier, task]


def offered(request: Request, caller: str, response: ReplyReader) -> tuple[Proofs, list[PromptEnd]]:
    """For all the choices together: the one client got them all, and only one request may inherit the session."""
    found, ends, replies = Proofs([], [], []), [], response.replies()
    # Of several choices, or of a stored conversation, the next request carries only a part.
    is_whole = len(replies) == len(request.conversations or request.prompts) == 1 and not request.previous_response
    if proofs.random_part(response.id):
        found.by_id.append(proof(caller, "response", response.id))
    for index, reply in list(replies.items())[:_MAX_FOLLOWED]:
        number = min(index // request.samples, len(request.conversations or request.prompts) - 1)
        if not request.prompts:
            found.by_id.extend(proofs.offered_by_id(caller, reply))
            found.by_text.extend(proofs.by_text(caller, request.conversations[number], reply))
            if is_whole:
                found.by_whole.append(proofs.by_whole(caller, [request.options, request.items], reply))
        elif (
            written := array("I", response.token_ids(index)).tobytes() if request.has_token_ids else reply.text.encode()
        ):
            found.by_text.append(proof(caller, text := request.prompts[number] + written))
            ends.append(proofs.prompt_end(text, len(text)))
            if is_whole and not request.options.get("suffix"):
                found.by_whole.append(proof(found.by_text[-1]))
    return found, ends


def _before_last_reply(request: Request) -> object:
    """The request that this one goes on from, if its client has changed nothing."""
    items = list(request.items)
    for is_reply in (False, True):
        while items and _is_reply(items[-1]) == is_reply:
            items.pop()
    return [request.options, items]


def _is_reply(item: Any) -> bool:
    return isinstance(item, dict) and any(turn.role == "assistant" for turn in turns_in(item))
