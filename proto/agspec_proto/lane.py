"""Frames the fast lane, which carries the Step stream of engine.proto over a plain Unix socket instead of gRPC.

The engine connects and sends its id as 8 bytes. After that, both sides send frames of 32-bit words
in the host's byte order. A frame starts with the number of words that follow.

    step:   step, rows, late, budget, drafter_accepted_tokens, the fields of StepTiming and of MeasuredGain, then the
            seven columns of StepRequest, its tokens, then its proposals
    drafts: step, rows, lost, then the four columns of StepResponse, its lost ids, then its tokens

`rows` and `lost` count the requests and the `lost_request_ids`, and a column has one word for each row.
The sidecar closes the connection on a malformed frame. The sidecar's end of the lane is `sidecar/native/lane.cpp`.
"""

import struct
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

VERSION = 4
"""The version covers this framing, and all else that only the plugin and the sidecar agree on."""
MISMATCH = "the plugin and the sidecar are from different releases of AgSpec; install one for both, and restart both"
GREETING = struct.Struct("=Q")
MAX_FRAME_WORDS = 1 << 24
_WORD = struct.Struct("=I")


class Timing(NamedTuple):
    """This tuple has the fields of the message StepTiming."""

    micros: int = 0
    requests: int = 0
    drafting_requests: int = 0
    drafted_tokens: int = 0
    context_tokens: int = 0


class Gain(NamedTuple):
    """This tuple has the fields of the message MeasuredGain."""

    micros: int = 0
    micros_alone: int = 0
    error_micros: int = 0
    doubt_micros: int = 0

    @classmethod
    def of(cls, *seconds: float) -> "Gain":
        scale = min(1e6, (2**32 - 1) / max(*seconds, 1))  # Beyond 71 minutes, only the times' ratios are kept.
        return cls(*(int(each * scale) for each in seconds))


NO_TIMING = Timing()
NO_GAIN = Gain()


@dataclass
class Step:
    """This class has the fields of the message StepRequest."""

    step: int
    request_ids: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    token_counts: list[int] = field(default_factory=list)
    verified_lens: list[int] = field(default_factory=list)
    max_draft_lens: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    draft_budget: int = 0
    timing: Timing = NO_TIMING
    late_steps: int = 0
    proposal_lens: list[int] = field(default_factory=list)
    proposals: list[int] = field(default_factory=list)
    drafter_accepted_tokens: int = 0
    gain: Gain = NO_GAIN


@dataclass(slots=True)
class Drafts:
    """This class has the fields of the message StepResponse, except `chances`."""

    step: int
    draft_lens: list[int]
    match_lens: list[int]
    corpora: list[int]
    forms: list[int]
    lost_request_ids: list[int]
    tokens: list[int]


def encode_step(step: Step) -> bytes:
    words = [
        0,
        step.step,
        len(step.request_ids),
        step.late_steps,
        step.draft_budget,
        step.drafter_accepted_tokens,
        *step.timing,
        *step.gain,
        *step.request_ids,
        *step.offsets,
        *step.token_counts,
        *step.verified_lens,
        *step.max_draft_lens,
        *step.finished,
        *(step.proposal_lens or [0] * len(step.request_ids)),
        *step.tokens,
        *step.proposals,
    ]
    words[0] = len(words) - 1
    return array("I", words).tobytes()


def take_drafts(buffer: bytearray) -> Drafts | None:
    """Removes and returns the first frame, or returns None if it is incomplete. A malformed frame raises ValueError."""
    if len(buffer) < _WORD.size:
        return None
    (count,) = _WORD.unpack_from(buffer)
    if not 3 <= count <= MAX_FRAME_WORDS:
        raise ValueError(f"a drafts frame cannot have {count} words")
    size = (count + 1) * _WORD.size
    if len(buffer) < size:
        return None
    words = array("I", buffer[:size])
    del buffer[:size]
    _, step, rows, lost = words[:4]
    body = words[4:]
    if 4 * rows + lost > len(body):
        raise ValueError(f"a drafts frame of {count} words cannot hold {rows} rows and {lost} lost ids")
    return Drafts(
        step,
        draft_lens=body[:rows].tolist(),
        match_lens=body[rows : 2 * rows].tolist(),
        corpora=body[2 * rows : 3 * rows].tolist(),
        forms=body[3 * rows : 4 * rows].tolist(),
        lost_request_ids=body[4 * rows : 4 * rows + lost].tolist(),
        tokens=body[4 * rows + lost :].tolist(),
    )
