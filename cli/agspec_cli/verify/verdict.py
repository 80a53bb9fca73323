"""Tells a fault from a server's rounding. A gap is the RMS difference of log-probabilities at one position."""

import enum
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from agspec_cli.verify.comparison import Reply, flips, flips_at_a_tie, gaps, logprob_fault, token_fault
from agspec_cli.verify.traffic import Request

_TIMES_ROUNDING = 3  # The tolerance is this many times the largest gap without drafts, outliers aside.
_OUTLIER = 20  # A gap of this many times the ninth decile is a fault, even in a reply without drafts.
_FINEST_TOLERANCE = 0.05  # 16-bit kernels may agree exactly at most tokens, and differ by one rounding at a few.
_COARSEST_TOLERANCE = 2.0  # A wrong context often moves log-probabilities by no more than this.
_FLIPS_PER_GAP = 5  # The chance that rounding changes a token is about its gap. The factor leaves a margin.
_LEAST_ACCEPTED = 20


class Outcome(enum.Enum):
    """Each value is the command's exit code."""

    PASS = 0
    FAIL = 1
    CANNOT_TELL = 3


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str
    request: Request | None = None
    """This is the request that failed, if one did."""


@dataclass(frozen=True)
class Result:
    """A result holds one request's two replies. Each reference scores its reply's tokens again, as a prompt."""

    request: Request
    undrafted: Reply
    undrafted_reference: Reply
    drafted: Reply
    drafted_reference: Reply
    accepted: int


def judge(results: Sequence[Result]) -> Verdict:
    rounding = [gap for each in results for gap in gaps(each.undrafted, each.undrafted_reference)]
    if not rounding:
        return Verdict(Outcome.CANNOT_TELL, "the server gave no log-probabilities")
    inexact = sorted(filter(None, rounding)) or [0]
    largest = min(inexact[-1], _OUTLIER * inexact[int(0.9 * (len(inexact) - 1))])
    tolerance = max(_TIMES_ROUNDING * largest, _FINEST_TOLERANCE)
    for result in results:
        for fault in filter(None, _faults(result, tolerance)):
            return Verdict(Outcome.FAIL, fault, result.request)

    tokens = sum(len(each.drafted.tokens) for each in results)
    flipped = [each for each in results if flips(each.drafted, each.undrafted)]
    mean_gap = statistics.fmean(min(gap, largest) for gap in rounding)
    suspects = [each for each in flipped if not flips_at_a_tie(each.drafted, each.undrafted)]
    if len(suspects) > 1 + _FLIPS_PER_GAP * mean_gap * tokens:
        fault = token_fault(suspects[0].drafted, suspects[0].undrafted)
        reason = f"drafts changed {len(suspects)} replies, which is more than rounding explains; in the first, {fault}"
        return Verdict(Outcome.FAIL, reason, suspects[0].request)

    accepted = sum(each.accepted for each in results)
    if not tolerance <= _COARSEST_TOLERANCE:
        reason = f"rounding moves log-probabilities by up to {largest:.2g} without drafts, which could hide a fault"
        return Verdict(Outcome.CANNOT_TELL, reason)
    if accepted < _LEAST_ACCEPTED:
        reason = f"only {accepted} drafted tokens were accepted; run it for more --seconds, or ask `agspec doctor` why"
        return Verdict(Outcome.CANNOT_TELL, reason)
    reason = (
        f"{len(results)} requests wrote {tokens} tokens, {accepted} of them from drafts. Their log-probabilities are "
        f"within {tolerance:.2g} of those without drafts, and rounding changed {len(flipped)} of the replies"
    )
    return Verdict(Outcome.PASS, reason)


def _faults(result: Result, tolerance: float) -> Iterator[str]:
    """Yields the faults that no flipped near-tie explains. A comparison that finds none may yield an empty string."""
    request = result.request
    yield logprob_fault(request, result.drafted, result.drafted_reference, tolerance)
    yield logprob_fault(request, result.drafted, result.undrafted, tolerance)
    if fault := logprob_fault(request, result.undrafted, result.undrafted_reference, tolerance):
        yield f"even without drafts, {fault}"
    if not flips(result.drafted, result.undrafted):
        yield token_fault(result.drafted, result.undrafted)
