"""Sends tiny requests as an agent would, to see whether gateways and routers pass on their tags and opt-outs.

Tags name a request's session, by a random secret. An opt-out asks AgSpec to leave the request alone.
"""

import contextlib
import secrets
import time
from collections.abc import Iterator
from typing import Any, Literal

from agspec_adapters.client.channel import Channel, TextLostError
from agspec_adapters.client.sender import open_channel
from agspec_adapters.vllm.setup.flags import MIDDLEWARE
from agspec_cli.server import CALL_S, Server
from agspec_proto import tags
from agspec_proto.endpoints import Address, ModelServer, Remote
from agspec_proto.v1 import sessions_pb2 as pb

Finding = tuple[Literal["ok", "note", "problem"], str]
"""A finding is a level and the text to print beside it."""

_ARRIVAL_S = 2.0
_ROUTER_FIX = "have the router hash X-Session-ID"
_COMPLETIONS = "/v1/completions"
_MESSAGES = [{"role": "user", "content": "ok"}]
_BODIES: dict[str, dict[str, Any]] = {
    _COMPLETIONS: {"prompt": "ok", "max_tokens": 1},
    "/v1/chat/completions": {"messages": _MESSAGES, "max_tokens": 1},
    "/v1/responses": {"input": "ok", "max_output_tokens": 16},  # Gateways enforce OpenAI's minimum of 16.
    "/v1/messages": {"messages": _MESSAGES, "max_tokens": 1},
}


class _Probe:
    """A probe is a session whose count of requests shows whether a request has reached the engine with its tags."""

    def __init__(self, server: Server, model: str, channel: Channel, secret: str) -> None:
        self._server = server
        self._model = model
        self._channel = channel
        self._secret = secret
        self.body_tags = {"vllm_xargs": tags.Tags(secret, tags.DOCTOR_ROLE).as_arguments()}
        self.header_tags = {tags.SECRET_HEADER: secret, tags.ROLE_HEADER: tags.DOCTOR_ROLE}

    def send(self, route: str, fields: dict[str, Any], headers: dict[str, str]) -> None:
        body = _BODIES[route] | {"model": self._model, "temperature": 0} | fields
        self._server.call(route, body, {"X-Session-ID": tags.session_id(self._secret)} | headers)

    def has_arrived(self, wait_s: float) -> bool:
        deadline = time.monotonic() + wait_s
        while not self._channel.call("GetSession", pb.GetSessionRequest(secret=self._secret), CALL_S).requests:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        return True


class Probes:
    """Sessions are opened at `sidecar`, and requests go to `server`."""

    def __init__(self, server: Server, sidecar: Address) -> None:
        self._server = server
        self._sidecar = sidecar
        self._model = ""

    def findings(self) -> Iterator[Finding]:
        try:
            self._model = self._server.model()["id"]
            with self._probe() as by_body, self._probe() as by_header:
                by_body.send(_COMPLETIONS, by_body.body_tags, {})
                by_header.send(_COMPLETIONS, {}, by_header.header_tags)
                in_body = by_body.has_arrived(_ARRIVAL_S)
                in_header = by_header.has_arrived(_ARRIVAL_S)
        except TextLostError:
            yield "problem", f"one session's calls reach several replicas; {_ROUTER_FIX}"
            return
        except (OSError, ValueError, LookupError, TypeError) as error:
            yield "problem", f"{self._server.address} did not serve a request ({error})"
            return
        yield from self._judge_tags(in_body=in_body, in_header=in_header)
        if in_body or in_header:
            for route in _BODIES:
                yield self._check_opt_out(route)

    def _judge_tags(self, *, in_body: bool, in_header: bool) -> Iterator[Finding]:
        if not (in_body or in_header):
            is_remote = isinstance(self._sidecar, ModelServer | Remote)
            fix = _ROUTER_FIX if is_remote else "check the URL and AGSPEC_SOCKET"
            lost = f"requests to {self._server.address} do not reach this sidecar's engine with their session"
            yield "problem", f"{lost}; {fix}, and let `vllm_xargs` through any gateway"
            return
        if in_body:
            yield "ok", "requests from agents with an adapter find their session"
        else:
            yield (
                "problem",
                "a gateway drops the field `vllm_xargs`, by which adapters name their session; let it through",
            )
        if in_header:
            yield "ok", "requests from agents without an adapter find their session, by its header"
        else:
            fix = f"pass vLLM `--middleware {MIDDLEWARE}`, and let a gateway forward them"
            yield "problem", f"headers name no session; {fix}"

    def _check_opt_out(self, route: str) -> Finding:
        """A request that opts out must not be counted, while a later one that does not opt out is."""
        field = "vllm_xargs" if route == _COMPLETIONS else "prompt_cache_key"
        try:
            with self._probe() as by_field, self._probe() as by_header, self._probe() as control:
                values = {
                    "vllm_xargs": by_field.body_tags["vllm_xargs"] | {tags.OFF_KEY: 1},
                    "prompt_cache_key": tags.OFF_CACHE_KEY,
                }
                by_field.send(route, by_field.body_tags | {field: values[field]}, by_field.header_tags)
                by_header.send(route, by_header.body_tags, by_header.header_tags | {tags.OFF_HEADER: "1"})
                control.send(route, control.body_tags, control.header_tags)
                if not control.has_arrived(_ARRIVAL_S):
                    return "note", f"opting out was not checked on {route}, as no request finds its session there"
                if by_field.has_arrived(0):
                    return "problem", f"an opt-out in `{field}` is lost on {route}; let that field through any gateway"
                if by_header.has_arrived(0):
                    return (
                        "note",
                        f"on {route}, the header X-AgSpec-Off is lost, so opt out in `{field}`, which arrives",
                    )
        except (OSError, ValueError) as error:
            return "note", f"opting out was not checked on {route} ({error})"
        return "ok", f"an opt-out in `{field}` arrives on {route}"

    @contextlib.contextmanager
    def _probe(self) -> Iterator[_Probe]:
        secret = secrets.token_hex(16)
        with contextlib.closing(open_channel(self._sidecar, tags.session_id(secret))) as channel:
            channel.call("OpenSession", pb.OpenSessionRequest(secret=secret), CALL_S)
            try:
                yield _Probe(self._server, self._model, channel, secret)
            finally:
                channel.call("CloseSession", pb.CloseSessionRequest(secret=secret), CALL_S)
