"""Compares a reply with a reference that was computed without drafts."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

from agspec_cli.verify.traffic import Request

FLOAT32_TOLERANCE = 1e-3
"""Rounding moves log-probabilities this far even in float32. A wrong context moves them hundreds of times as far."""
_LEAST_LOGPROB = -1e3  # A token that a grammar rules out has minus infinity, which the HTTP API writes as -9999.

Logprobs = Mapping[int, float]
"""These map token ids to log-probabilities at one position, for the written token and the likeliest few."""


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    """The list is empty if the request asked for no log-probabilities."""
    end: str = ""
    """This says why the server ended the reply. It is empty if the client hung up first."""


def gap(first: Logprobs, second: Logprobs) -> float:
    """Returns the root mean square difference over the tokens that both have, or infinity if they share none."""
    differences = [
        max(first[token], _LEAST_LOGPROB) - max(second[token], _LEAST_LOGPROB) for token in first.keys() & second.keys()
    ]
    return math.sqrt(statistics.fmean(each**2 for each in differences)) if differences else math.inf


def gaps(reply: Reply, reference: Reply) -> list[float]:
    """Returns the gap at each position before which both replies have the same tokens, and so the same context."""
    shared = _shared_len(reply, reference)
    return list(map(gap, reply.logprobs[: shared + 1], reference.logprobs))


def logprob_fault(request: Request, reply: Reply, reference: Reply, tolerance: float) -> str:
    """Returns where the model computed something else than for the reference, or an empty string if nowhere."""
    for position, found in enumerate(gaps(reply, reference)):
        if not found <= tolerance:
            return f"at token {position}, log-probabilities are off by {found:.3g}, where {tolerance:.3g} is allowed"
    if request.takes_likeliest:
        for position, (token, logprobs) in enumerate(zip(reply.tokens, reply.logprobs, strict=False)):
            if logprobs[token] < max(logprobs.values()) - FLOAT32_TOLERANCE:
                return f"token {position} is {token}, although the model found another likelier"
    return ""


def flips(reply: Reply, reference: Reply) -> bool:
    """Returns whether the two replies have different tokens at some position."""
    return _shared_len(reply, reference) < min(len(reply.tokens), len(reference.tokens))


def flips_at_a_tie(reply: Reply, reference: Reply) -> bool:
    """Returns whether the reference found the first differing tokens equally likely, which is common in 16 bits.

    The two replies must differ in a token.
    """
    shared = _shared_len(reply, reference)
    logprobs = reference.logprobs[shared] if reference.logprobs else {}
    both = [logprobs.get(each.tokens[shared], math.nan) for each in (reply, reference)]
    return abs(both[0] - both[1]) <= FLOAT32_TOLERANCE


def token_fault(reply: Reply, reference: Reply) -> str:
    """Returns where the replies' tokens or endings first differ, or an empty string if they do not."""
    if flips(reply, reference):
        shared = _shared_len(reply, reference)
        return f"token {shared} is {reply.tokens[shared]}, and without drafts {reference.tokens[shared]}"
    is_cut_short = not reply.end and len(reply.tokens) <= len(reference.tokens)
    if is_cut_short or (len(reply.tokens), reply.end) == (len(reference.tokens), reference.end):
        return ""
    return (
        f"it ends after {len(reply.tokens)} tokens ({reply.end}), "
        f"and without drafts after {len(reference.tokens)} ({reference.end})"
    )


def _shared_len(first: Reply, second: Reply) -> int:
    pairs = enumerate(zip(first.tokens, second.tokens, strict=False))
    return next((position for position, (a, b) in pairs if a != b), min(len(first.tokens), len(second.tokens)))
