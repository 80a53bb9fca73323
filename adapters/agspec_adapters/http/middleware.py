"""ASGI middleware that tags each request with its session, and has its tool results indexed."""

import asyncio
import functools
import json
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agspec_adapters.failures import Failures
from agspec_adapters.http import asgi, identity, relay
from agspec_adapters.http.asgi import App, Message, Receive, Send
from agspec_adapters.http.feeder import Feeder, Formats
from agspec_adapters.http.lineage import Lineage
from agspec_adapters.http.prediction import Encode, PredictionUsage
from agspec_adapters.http.recorder import Recorder
from agspec_proto import tags
from agspec_proto.chat.replies import ReplyReader
from agspec_proto.chat.requests import Request
from agspec_proto.chat.turns import MessageError
from agspec_proto.endpoints import HTTP_GREETING, HTTP_ROUTE
from agspec_proto.lineage.joining import GROUP_ADVICE, Rule
from agspec_proto.settings import Settings
from agspec_proto.tags import Tags

OnReply = Callable[[ReplyReader], None]

_TOKEN_ROUTE = "/inference/v1/generate"
_RESPONSES_ROUTE = "/v1/responses"
_ROUTES = (
    *("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions", _RESPONSES_ROUTE, "/v1/messages"),
    *("/invocations", _TOKEN_ROUTE),
)
_OWNER_KEY = "agspec.middleware"
_THREADS = 8
_MAX_INLINE_BYTES = 16 << 10  # Of a response, to parse on the event loop.
_MAX_UNREAD_BYTES = 32 << 20


class Server(NamedTuple):
    formats: Formats
    api_keys: Sequence[str]
    """vLLM leaves some routes open. A request there without one of these gets nothing from us."""
    encode: Encode | None = None
    """Its tokenizer's."""
    model: str = ""


@dataclass
class _Exchange:
    """What a request asks to be done with its response."""

    listeners: list[OnReply] = field(default_factory=list)
    usage: PredictionUsage | None = None
    own_session: Tags | None = None
    """One that was opened for this request alone, and ends with it."""


class SessionMiddleware:
    """Responses pass through unchanged, but for the counts of a prediction. So does a request that it cannot read.

    Whatever takes time runs on a thread, so the event loop goes on serving other requests.
    """

    def __init__(
        self, app: App, settings: Settings, server_of: Callable[[Message], Server], failures: Failures
    ) -> None:
        self._app = app
        self._settings = settings
        self._server_of = server_of
        self._rule = Rule(settings.one_team)
        self._failures = failures
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="agspec-middleware")
        self._lineage = Lineage(settings.engine_address, failures)
        self._recorder = Recorder(settings.record, settings.record_size, failures) if settings.record else None
        self._relay = relay.Relay(settings)
        self._feeder: Feeder | None = None
        self._feeder_lock = threading.Lock()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].endswith(f"{HTTP_ROUTE}hello"):
            return await asgi.send_json(send, 200, HTTP_GREETING)
        is_post = scope["type"] == "http" and scope["method"] == "POST"
        if is_post and scope["path"].endswith(HTTP_ROUTE + (method := scope["path"].rpartition("/")[2])):
            return await asgi.send_json(send, *await self._pass_on(method, scope, receive))
        if not (is_post and scope["path"].endswith(_ROUTES)):
            return await self._app(scope, receive, send)
        if scope.setdefault(_OWNER_KEY, self) is not self:  # Installed twice, it would index everything twice.
            return await self._app(scope, receive, send)
        exchange = _Exchange()
        listeners, is_read, response = exchange.listeners, False, ReplyReader()

        # Only once the app asks for the body, so that a request which it refuses costs nothing.
        async def receive_tagged() -> Message:
            nonlocal is_read
            if is_read:
                return await receive()
            is_read, chunks = True, []
            while (message := await receive())["type"] == "http.request":
                chunks.append(message.get("body", b""))
                if not message.get("more_body"):
                    body = b"".join(chunks)
                    with self._failures.guarded("request not tagged"):
                        body = await self._off_loop(self._tag, scope, body, exchange)
                    return {"type": "http.request", "body": body, "more_body": False}
            return message

        async def send_on(message: Message) -> None:
            if message.get("status", 200) != 200 or response.unread_bytes > _MAX_UNREAD_BYTES:
                listeners.clear()
            if listeners and message["type"] == "http.response.body":
                try:
                    await self._follow(response, message, listeners)
                except Exception as error:
                    self._failures.add("reply not followed", error)
                    listeners.clear()
            if exchange.usage and exchange.usage.takes(message):
                for each in await self._off_loop(exchange.usage.filled, message):
                    await send(each)
            else:
                await send(message)

        scope["headers"] = [header for header in scope["headers"] if header[0] != b"content-length"]
        try:
            await self._app(scope, receive_tagged, send_on)
        finally:
            if exchange.own_session and self._feeder:
                self._feeder.close(exchange.own_session)

    async def _pass_on(self, method: str, scope: Message, receive: Receive) -> relay.Answer:
        if (body := await asgi.read_body(receive, relay.MAX_BODY_BYTES)) is None:
            return relay.refusal(413, f"the limit is {relay.MAX_BODY_BYTES >> 20} MiB")
        keys = self._server_of(scope).api_keys
        call = method, body, () if identity.has_key(asgi.headers_of(scope), keys) else keys
        return await asyncio.get_running_loop().run_in_executor(self._relay.threads, self._relay.answer, *call)

    async def _off_loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def _follow(self, response: ReplyReader, message: Message, listeners: list[OnReply]) -> None:
        chunk, is_last = message.get("body", b""), not message.get("more_body")
        if response.unread_bytes + len(chunk) > _MAX_INLINE_BYTES:
            await self._off_loop(functools.partial(response.feed, chunk, is_last=is_last))
        else:
            response.feed(chunk, is_last=is_last)
        # Before the client has the end, as its next request may follow at once.
        while listeners and (is_last or response.is_done):
            await self._off_loop(listeners.pop(), response)

    def _tag(self, scope: Message, raw: bytes, exchange: _Exchange) -> bytes:
        try:
            body = json.loads(raw)
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            return raw  # The client's mistake is no failure of ours, and vLLM will name it.
        server, headers = self._server_of(scope), asgi.headers_of(scope)
        sampling = body["sampling_params"] if scope["path"].endswith(_TOKEN_ROUTE) else None
        arguments = (body.get("vllm_xargs") or {}) | ((sampling or {}).get("extra_args") or {})
        if not identity.has_key(headers, server.api_keys) or identity.opts_out(headers, body):
            arguments[tags.OFF_KEY] = "1"
        if not tags.is_off(arguments):
            is_pooling = scope["path"].endswith("/invocations") and "input" in body
            if is_pooling or not any(map(body.get, ("messages", "input", "prompt", "token_ids"))):
                return raw
            seen = body | {"vllm_xargs": arguments}
            # Only on the Responses route does vLLM put the previous response into the prompt.
            if not scope["path"].endswith(_RESPONSES_ROUTE):
                seen.pop("previous_response_id", None)
            try:
                request = Request.of(seen)
            except (MessageError, TypeError, OverflowError):
                return raw
            arguments |= self._join(server, headers, seen, request, len(raw), exchange).as_arguments()
        added = (
            {"vllm_xargs": arguments} if sampling is None else {"sampling_params": sampling | {"extra_args": arguments}}
        )
        if not (body and (end := raw.rstrip()).endswith(b"}") and b"\0" not in raw[:4]):  # It may be UTF-16.
            return json.dumps(body | added).encode()
        # JSON's last value for a key wins, so the client's own bytes stay as they are.
        return b"".join([end[:-1], b",", json.dumps(added)[1:].encode()])

    def _join(
        self,
        server: Server,
        headers: dict[str, str],
        body: dict[str, Any],
        request: Request,
        size: int,
        exchange: _Exchange,
    ) -> Tags:
        found = identity.identify(headers, body, self._rule)
        group = found.group if self._rule.admits_group(found.group) else ""
        if group != found.group:
            self._failures.add("group ignored", GROUP_ADVICE)  # The sidecar counts it, from the request's tag.
        recorded = found
        if not found.secret:
            claim = self._lineage.claim(identity.caller(headers, body) + group, request)
            if not body.get("background"):  # Such a request runs on after its response has ended.
                exchange.listeners.append(functools.partial(self._lineage.offer, claim, request))
            recorded = found._replace(secret=claim.secret)
            # Most first requests have no second, so they leave no session behind.
            will_go_on = not request.is_single_first_call or (request.tools and request.has_files)
            found = recorded if claim.is_continued or found.group or will_go_on else found._replace(is_first_call=True)
        if not found.secret and (request.prediction or request.has_files):
            found = exchange.own_session = found._replace(secret=secrets.token_hex(16), is_first_call=False)
        if request.prediction and server.encode:
            exchange.usage = PredictionUsage(request.prediction, server.encode, self._failures)
        if self._recorder and not request.has_token_ids and found.role != tags.DOCTOR_ROLE:
            exchange.listeners.append(functools.partial(self._recorder.put, recorded, server.model, body))
        if found.secret:
            with self._feeder_lock:
                self._feeder = self._feeder or Feeder(self._settings.socket, server.formats, self._failures)
            self._feeder.put(found, request, size)
        return found
