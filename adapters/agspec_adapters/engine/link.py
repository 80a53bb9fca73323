"""Keeps an engine's requests in step with the sidecar, whatever the sidecar does."""

import itertools
import operator
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agspec_adapters.engine.connection import Connection
from agspec_adapters.engine.connector import Connector, Start, StartState
from agspec_adapters.failures import Failures
from agspec_proto import lane
from agspec_proto.tags import Tags
from agspec_proto.v1.engine_pb2 import RegisterEngineRequest

_MAX_REST_STEPS = 256  # After late answers, the link rests: it sends nothing for up to this many steps.
_MAX_GAINS = 256  # At most this many measurements of the speed-up are kept while the sidecar is away.
_FLUSH_S = 0.25
_ROWS_PER_TIMEOUT = 128  # A larger batch gets a longer time-out, as its forward pass takes longer too.


class Row(NamedTuple):
    """A row describes a request that has new tokens."""

    key: str
    verified_len: int
    """The model verified this many tokens of the request's last draft."""
    max_draft_len: int
    proposal: Sequence[int] = ()
    """The engine's model drafter would write these tokens next."""


@dataclass(slots=True)
class _Request:
    tags: Tags
    tokens: Sequence[int]
    start: Start | None = None  # This tracks the prompt's upload. With None, the next row sends the prompt again.
    prompt_len: int = 0
    sent_len: int = 0  # The sidecar has this many of `tokens`.
    has_draft: bool = False  # This is true if the engine got the sidecar's latest draft.
    unused_draft: Sequence[int] = ()  # This draft answered `watch`, so it was not run. It starts at `sent_len`.


@dataclass(slots=True)
class _EndedRequest:
    request: _Request
    verified_len: int  # The model verified this many drafted tokens in the request's last step.


@dataclass(slots=True)
class _Flight:
    """A flight is a step that the sidecar has not answered yet."""

    step: lane.Step
    keys: list[str]  # The keys name the step's leading rows. The other rows are ended requests.
    is_watched: bool = False


class Link:
    """Call a link from one thread: the scheduler's, or with asynchronous scheduling the first worker's.

    The constructor connects, and waits for the sidecar's answer. After that only `collect` waits, for a bounded time.
    At most one step is in flight, so a frozen sidecar costs one time-out. Prompts, and the last rows of requests that
    have ended, are kept until the sidecar answers or the connection ends.
    """

    def __init__(
        self,
        socket: Path,
        registration: RegisterEngineRequest,
        *,
        vocab_size: int,
        timeout_s: float,
        failures: Failures,
    ) -> None:
        self.failures = failures
        self.last_answer: lane.Drafts | None = None
        """The last collected answer has the match lengths and sources of the latest drafts."""
        self.drafter_accepted_tokens = 0
        """The engine adds to this count, and the next step reports it to the sidecar."""
        self.gains: deque[lane.Gain] = deque(maxlen=_MAX_GAINS)
        """The engine appends its timings with and without drafts here, and each step reports one to the sidecar."""
        self._vocab_size = vocab_size
        self._timeout_s = timeout_s
        self._connector = Connector(socket, registration, self.failures)
        self._connection: Connection | None = None
        self._requests: dict[str, _Request] = {}
        self._ended: list[_EndedRequest] = []
        self._numbers = (number % 2**32 for number in itertools.count(1))
        self._flight: _Flight | None = None
        self._awaited = False  # `collect` waits for the step in flight only if this is true.
        self._late_steps = 0  # This many answers in a row have come late.
        self._unreported_late_steps = 0
        self._rest_steps = 0
        self._lock = threading.Lock()  # The engine's thread and `_flush_while_idle` share this lock.
        self._closed = threading.Event()
        threading.Thread(target=self._flush_while_idle, name="agspec-flush", daemon=True).start()

    @property
    def is_resting(self) -> bool:
        """Returns whether `send` will ignore its arguments, because answers have come too late."""
        return self._rest_steps > 0

    @property
    def can_ask(self) -> bool:
        """Returns whether `send` would reach a sidecar that is keeping up."""
        with self._lock:
            self._catch_up()
            return bool(self._connection) and not self._flight and not self._rest_steps

    def add(self, key: str, tags: Tags, tokens: Sequence[int]) -> None:
        """`tags` name the request's session. `tokens` is the engine's own prompt and output, which may only grow."""
        with self._lock:
            self._follow_connector()
            request = _Request(tags, tokens)
            self._requests[key] = request
            self._start(request)

    def end(self, key: str, verified_len: int) -> None:
        """The request's last tokens go out with the next step, or soon if there is none."""
        with self._lock:
            request = self._requests.pop(key, None)
            if request and request.start:
                self._ended.append(_EndedRequest(request, verified_len))

    def send(self, rows: Sequence[Row], draft_budget: int = 0, timing: lane.Timing = lane.NO_TIMING) -> None:
        """Asks for drafts of `draft_budget` tokens in all, or any number if 0. `timing` describes the last step."""
        with self._lock:
            self._catch_up()
            self._send_if_clear(rows, draft_budget, timing)

    def watch(self, rows: Sequence[Row], draft_budget: int, timing: lane.Timing) -> float:
        """Sends a step whose drafts will not be run, so nothing waits for them.

        Returns how many tokens of the last such drafts have since been written, by the average request.
        """
        with self._lock:
            self._catch_up()
            right_tokens = 0
            for request in self._requests.values():
                if request.unused_draft:
                    right_tokens += common_prefix(request.unused_draft, request.tokens[request.sent_len :])
                    request.unused_draft = ()
            self._send_if_clear(rows, draft_budget, timing)
            if self._awaited and self._flight:
                self._flight.is_watched = True
            self._awaited = False
        return right_tokens / max(len(rows), 1)

    def collect(self) -> dict[str, list[int]]:
        """Returns the drafts for the rows last sent, by key. Each draft is within its limit and the vocabulary."""
        if not self._awaited:
            return {}
        with self._lock:
            return self._collect()

    def close(self) -> None:
        self._closed.set()
        self._connector.close()
        with self._lock:
            self._follow_connector()

    def _flush_while_idle(self) -> None:
        """Sends the ends of the last requests, since an idle engine takes no step that could carry them."""
        while not self._closed.wait(_FLUSH_S):
            if self._ended and not self._requests:
                with self._lock:
                    self._follow_connector()
                    if self._flight and not self._requests:
                        self._receive(0)
                    if self._connection and not self._flight and not self._requests:
                        self._send(self._connection, lane.Step(next(self._numbers)), ())

    def _catch_up(self) -> None:
        """Clears the way for a step, by taking up a new connection and any answer that nothing has waited for."""
        self._follow_connector()
        if self._flight:
            self._receive(0)

    def _send_if_clear(self, rows: Sequence[Row], draft_budget: int, timing: lane.Timing) -> None:
        self._awaited = False
        if self._rest_steps:
            self._rest_steps -= 1
        elif self._connection and not self._flight and (rows or self._ended):
            step = lane.Step(next(self._numbers), draft_budget=draft_budget, timing=timing)
            self._send(self._connection, step, rows)

    def _collect(self) -> dict[str, list[int]]:
        flight = self._flight
        self._awaited = False
        if flight is None:
            return {}
        timeout_s = self._timeout_s * max(1, len(flight.keys) / _ROWS_PER_TIMEOUT)
        answer = self._receive(timeout_s)
        if self._flight:
            self.failures.add("drafts came late", f"over {timeout_s * 1000:g} ms")
            # A sidecar that is always slow must not cost a time-out on every other step.
            self._rest_steps = min(2**self._late_steps - 1, _MAX_REST_STEPS)
            self._unreported_late_steps += 1
            self._late_steps = min(self._late_steps + 1, 16)
        if answer is None:
            return {}
        self._late_steps = 0
        self.last_answer = answer
        drafts = self._drafts_in(answer, flight)
        for key in drafts:
            self._requests[key].has_draft = True
        return drafts

    def _drafts_in(self, answer: lane.Drafts, flight: _Flight) -> dict[str, list[int]]:
        drafts = {}
        end = 0
        for key, draft_len in zip(flight.keys, answer.draft_lens, strict=False):
            end += draft_len
            if draft_len and key in self._requests:
                drafts[key] = answer.tokens[end - draft_len : end]
        return drafts

    def _follow_connector(self) -> None:
        """Switches to the connector's connection. A new one knows no requests, so each restarts with its next row."""
        connection = self._connector.connection
        if connection is self._connection:
            return
        if self._connection:
            self._connection.drop_transport()
        self._connection = connection
        self._flight = None
        self._ended.clear()
        self._late_steps = 0
        self._rest_steps = 0
        for request in self._requests.values():
            request.start = None

    def _start(self, request: _Request) -> None:
        if self._connection:
            request.prompt_len = len(request.tokens)
            request.sent_len = request.prompt_len
            request.has_draft = False
            prompt = request.tokens[: request.prompt_len]
            request.start = Start(self._connection, next(self._numbers), request.tags, prompt)
            self._connector.send(request.start)

    def _send(self, connection: Connection, step: lane.Step, rows: Iterable[Row]) -> None:
        keys = []
        proposals = []
        for key, verified_len, max_draft_len, proposal in rows:
            request = self._requests.get(key)
            if request is None:
                continue
            if request.start is None:
                self._start(request)
            elif _add_row(step, request, verified_len, max_draft_len, finished=False):
                keys.append(key)
                proposals.append(proposal)
        all_ended = self._ended
        self._ended = []
        for ended in all_ended:
            start = ended.request.start
            if start and start.state is StartState.QUEUED:
                self._ended.append(ended)
            else:
                _add_row(step, ended.request, ended.verified_len, 0, finished=True)
        if not step.request_ids:
            return
        step.late_steps = self._unreported_late_steps
        self._unreported_late_steps = 0
        step.gain = self.gains.popleft() if self.gains else lane.NO_GAIN
        step.drafter_accepted_tokens = self.drafter_accepted_tokens
        self.drafter_accepted_tokens = 0
        if any(proposals):
            ended_rows = len(step.request_ids) - len(proposals)
            step.proposal_lens = [*map(len, proposals), *[0] * ended_rows]
            step.proposals = list(itertools.chain(*proposals))
        try:
            connection.transport.send(step)
        except (OSError, ValueError) as error:
            self._drop_transport(connection, error)
        else:
            self._flight = _Flight(step, keys)
            self._awaited = any(step.max_draft_lens)

    def _receive(self, timeout_s: float) -> lane.Drafts | None:
        """Returns the answer if it is usable. `_flight` stays set only if the step is still unanswered."""
        connection = self._connection
        flight = self._flight
        assert connection and flight
        try:
            answer = connection.transport.receive(timeout_s)
            if answer is None:
                return None
            if answer.step != flight.step.step:
                raise ConnectionError("the answer is for another step")
        except (OSError, ValueError) as error:
            self._drop_transport(connection, error)
            return None
        self._flight = None

        if answer.lost_request_ids:
            self.failures.add("request restarted", "the sidecar missed some of its tokens")
            lost = set(answer.lost_request_ids)
            for request in self._requests.values():
                if request.start and request.start.request_id in lost:
                    request.start = None
        if fault := self._fault(flight.step, answer):
            self.failures.add("bad drafts", fault)
            return None
        if flight.is_watched:
            for key, draft in self._drafts_in(answer, flight).items():
                self._requests[key].unused_draft = draft
        return answer

    def _fault(self, step: lane.Step, answer: lane.Drafts) -> str | None:
        if len(answer.draft_lens) != len(step.request_ids):
            return "the rows do not match the step's"
        if sum(answer.draft_lens) != len(answer.tokens):
            return "the lengths do not match the tokens"
        if any(map(operator.gt, answer.draft_lens, step.max_draft_lens)):
            return "a draft is too long"
        if max(answer.tokens, default=0) >= self._vocab_size:
            return "a token is outside the vocabulary"  # Such a token would kill the engine.
        return None

    def _drop_transport(self, connection: Connection, error: Exception) -> None:
        self.failures.add("step failed", error)
        self._flight = None
        connection.drop_transport()


def _add_row(step: lane.Step, request: _Request, verified_len: int, max_draft_len: int, *, finished: bool) -> bool:
    """Returns False, and adds no row, if the sidecar does not have the request's prompt yet."""
    start = request.start
    if start is None or start.state is not StartState.DONE:
        return False
    tokens = request.tokens[request.sent_len :]
    step.request_ids.append(start.request_id)
    step.offsets.append(request.sent_len - request.prompt_len)
    step.token_counts.append(len(tokens))
    step.verified_lens.append(verified_len if request.has_draft else 0)
    step.max_draft_lens.append(max_draft_len)
    step.finished.append(int(finished))
    step.tokens += tokens
    request.sent_len += len(tokens)
    request.has_draft = False
    request.unused_draft = ()
    return True


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns how many leading tokens the two sequences share."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))
