"""The thread that carries one agent run's events (files and tool outputs) to the sidecar, through any outage."""

import atexit
import concurrent.futures.thread  # noqa: F401 (see `_no_fork`)
import contextlib
import encodings.idna  # noqa: F401 (see `_no_fork`)
import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from agspec_adapters.client.channel import Channel, TextLostError
from agspec_adapters.client.grpc_channel import GrpcChannel
from agspec_adapters.client.http_channel import HttpChannel
from agspec_adapters.client.outbox import Event, Outbox
from agspec_adapters.failures import Failures, describe
from agspec_proto.endpoints import Address, ModelServer
from agspec_proto.files.screening import shows_secret
from agspec_proto.tags import session_id
from agspec_proto.v1 import sessions_pb2 as pb

_RETRY_S = 0.5
_MOST_ROUNDS_APART = 32  # A model server is retried at least once in this many passes over the addresses.
_CALL_TIMEOUT_S = 2.0
_EXIT_WAIT_S = 1.0
_BATCH_CHARS = 200_000  # Proxies often limit a request's body to a megabyte.

_senders: weakref.WeakSet["Sender"] = weakref.WeakSet()
# A child that is forked while a thread imports a module can never import that module. Making a channel imports modules
# but waits for no network, so a fork waits on this lock until the channel is made. The modules that connecting would
# import are imported above.
_no_fork = threading.RLock()


def open_channel(address: Address, routing_id: str) -> Channel:
    with _no_fork:
        if isinstance(address, ModelServer):
            return HttpChannel(address, routing_id)
        return GrpcChannel(address, routing_id)


class _Batch(NamedTuple):
    events: list[Event]
    """An idle session has no events, and sends the empty batch to notice a restart before the next model call."""
    is_closed: bool = False


class Sender:
    """Sends events to the first of `addresses` that answers, for the session that `opening.secret` names."""

    def __init__(
        self,
        addresses: Sequence[Address],
        opening: pb.OpenSessionRequest,
        failures: Failures,
        *,
        expects_server: bool = False,
    ) -> None:
        self._opening = opening
        self._failures = failures
        self._is_inherited = False
        self._changed = threading.Condition()  # This lock guards the fields below.
        self._causes = dict.fromkeys(addresses, "")  # Each address has the cause of its last failure.
        self._expects_server = expects_server
        self._failed_rounds = 0
        self._outbox = Outbox()
        self._channel: Channel | None = None  # There is a channel while the session is open at the sidecar.
        self._closed = False
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._changed:
            if self._thread or self._closed:
                return
            self._thread = threading.Thread(target=self._run, name="agspec-client", daemon=True)
            self._thread.start()
        _senders.add(self)
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    def inherit(self) -> None:
        """Resets the sender in a forked child, which starts its thread on first use. The parent closes the session."""
        self._changed = threading.Condition()
        self._outbox = Outbox()
        self._thread = None
        self._channel = None
        self._is_inherited = True

    def add_server(self, server: ModelServer | None) -> None:
        """Adds a model call's server to the addresses, as it may relay events. None stands for someone else's server.

        Until the first model call, a sender that `expects_server` reports no outage.
        """
        with self._changed:
            self._expects_server = False
            if server and server not in self._causes:
                self._causes[server] = ""
                self._failed_rounds = 0
                self._changed.notify_all()

    def put(self, event: Event) -> None:
        with self._failures.guarded("client not started"):
            self.start()
        with self._changed:
            dropped = 0 if self._closed else self._outbox.put(event)
            self._changed.notify_all()
        for _ in range(dropped):
            self._failures.add("event dropped", "it is too large, or the queue is full")

    def use_diffs(self) -> bool:
        """Sets the edit format to diffs, and returns whether it changed. The sidecar learns before the next event."""
        is_news = self._opening.edit_format != pb.EDIT_FORMAT_DIFF
        self._opening.edit_format = pb.EDIT_FORMAT_DIFF
        return is_news

    def wait_indexed(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        self.start()
        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._channel and not self._outbox.unsent), timeout_s)
            channel = None if self._closed or self._outbox.unsent else self._channel
        if channel is None:
            return False
        channel.call("WaitIndexed", pb.WaitIndexedRequest(secret=self._opening.secret), deadline - time.monotonic())
        return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            channel = self._channel
            self._changed.notify_all()
        if channel:
            channel.interrupt()

    def join(self, timeout_s: float) -> None:
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout_s)

    def _run(self) -> None:
        while True:
            # A model server without AgSpec is asked ever more rarely.
            rounds = self._failed_rounds
            is_power_of_two = rounds & (rounds - 1) == 0
            is_due = is_power_of_two or rounds % _MOST_ROUNDS_APART == 0
            known = list(self._causes)
            answered = any(self._try(each) for each in known if is_due or not isinstance(each, ModelServer))
            with self._changed:
                self._channel = None
                self._outbox.resend()
                if len(known) < len(self._causes) and not self._closed:
                    continue
                self._failed_rounds += 1
                self._changed.notify_all()
                is_outage = not (answered or self._closed or self._expects_server)
            if is_outage:
                self._failures.add("no sidecar answers", self._outage())
            with self._changed:
                self._changed.wait_for(lambda: self._closed or not self._failed_rounds, _RETRY_S)
                if self._closed:
                    self._outbox = Outbox()
                    return

    def _try(self, address: Address) -> bool:
        """Serves the session through `address`. Returns False if that ended in an outage."""
        try:
            routing_id = session_id(self._opening.group or self._opening.secret)
            with contextlib.closing(open_channel(address, routing_id)) as channel:
                self._serve(channel)
        except Exception as error:
            self._channel = None
            self._causes[address] = describe(error)
            # A sidecar that has evicted the session's text is still reachable, and only needs the text again.
            return self._closed or isinstance(error, TextLostError)
        return True

    def _outage(self) -> str:
        with self._changed:
            return "; ".join(f"{address}: {cause or 'no answer yet'}" for address, cause in self._causes.items())

    def _serve(self, channel: Channel) -> None:
        secret = self._opening.secret
        edit_format = self._opening.edit_format
        channel.call("OpenSession", self._opening, _CALL_TIMEOUT_S)
        ended = threading.Event()

        def on_end() -> None:
            """The channel calls this if the sidecar drops the session, which wakes the loop so that `send` raises."""
            with self._changed:
                ended.set()
                self._changed.notify_all()

        try:
            channel.listen(secret, on_end)
            while True:
                events, is_closed = self._next_batch(channel, ended)
                if is_closed:
                    break
                if edit_format != self._opening.edit_format:
                    edit_format = self._opening.edit_format
                    channel.call("OpenSession", self._opening, _CALL_TIMEOUT_S)
                for refusal in channel.send(list(map(self._request, events))):
                    self._failures.add("event refused", refusal)
                with self._changed:
                    for event in events:
                        self._outbox.mark_sent(event)
                    self._changed.notify_all()
        finally:
            if self._closed and not self._is_inherited:
                channel.call("CloseSession", pb.CloseSessionRequest(secret=secret), _CALL_TIMEOUT_S)

    def _next_batch(self, channel: Channel, ended: threading.Event) -> _Batch:
        with self._changed:
            self._channel = channel
            if not self._outbox.unsent:
                self._failed_rounds = 0
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or ended.is_set() or self._outbox.unsent, channel.idle_s)
            if self._closed:
                return _Batch([], is_closed=True)
            return _Batch(self._outbox.oldest(_BATCH_CHARS))

    def _request(self, event: Event) -> pb.StreamEventsRequest:
        if event.kind == "tool_output" and shows_secret(event.origin, event.text):
            event = Event(event.kind, origin="", text="")
        request = pb.StreamEventsRequest(secret=self._opening.secret)
        body = getattr(request, event.kind)
        if event.text:
            body.text = valid_unicode(event.text)
        setattr(body, "command" if event.kind == "tool_output" else "path", valid_unicode(event.origin))
        return request


def valid_unicode(text: str) -> str:
    """Returns text that a protobuf string can hold, which output decoded with `surrogateescape` is not."""
    return text.encode(errors="replace").decode()


def _close_all() -> None:
    senders = list(_senders)
    for sender in senders:
        sender.close()
    deadline = time.monotonic() + _EXIT_WAIT_S
    for sender in senders:
        sender.join(max(0.0, deadline - time.monotonic()))


def _after_fork_in_child() -> None:
    _no_fork.release()
    for sender in _senders:
        sender.inherit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_after_fork_in_child)
