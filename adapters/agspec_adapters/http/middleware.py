"""ASGI middleware that names each request's session (an agent run) in `vllm_xargs`, and indexes its tool results."""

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
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    _RESPONSES_ROUTE,
    "/v1/messages",
    "/invocations",
    _TOKEN_ROUTE,
)
_OWNER_KEY = "agspec.middleware"
_THREADS = 8
_MAX_INLINE_BYTES = 16 << 10  # At most this much of a response is parsed on the event loop.
_MAX_UNREAD_BYTES = 32 << 20


class Server(NamedTuple):
    """What the middleware needs to know about the model server that it runs in."""

    formats: Formats
    """The formats of tool calls and edits decide in which spellings the sidecar indexes files."""
    api_keys: Sequence[str]
    """vLLM leaves some routes open. A request there without one of these keys is not indexed and gets no drafts."""
    encode: Encode | None = None
    """The server's tokenizer encodes text with this function. Without one, a prediction's tokens are not counted."""
    model: str = ""


@dataclass
class _Exchange:
    """The work that tagging a request leaves to be done with its response."""

    listeners: list[OnReply] = field(default_factory=list)
    """Each listener is called once, when a successful response is complete."""
    usage: PredictionUsage | None = None
    own_session: Tags | None = None
    """This session was opened for the one request, and is closed when the request ends."""


class SessionMiddleware:
    """Adds session tags to model requests, and relays adapters' calls to the sidecar.

    A request that cannot be read passes unchanged. So does every response, except for a predicted output's usage.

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
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"]
        if path.endswith(f"{HTTP_ROUTE}hello"):
            return await asgi.send_json(send, 200, HTTP_GREETING)
        is_post = scope["method"] == "POST"
        rpc_method = path.rpartition("/")[2]
        if is_post and path.endswith(HTTP_ROUTE + rpc_method):
            answer = await self._relay_call(rpc_method, scope, receive)
            return await asgi.send_json(send, answer.status, answer.body)
        if not (is_post and path.endswith(_ROUTES)):
            return await self._app(scope, receive, send)
        # If the middleware is installed twice, only the outer one acts, or everything would be indexed twice.
        if scope.setdefault(_OWNER_KEY, self) is not self:
            return await self._app(scope, receive, send)
        await self._serve_model_request(scope, receive, send)

    async def _serve_model_request(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange = _Exchange()
        listeners = exchange.listeners
        response = ReplyReader()
        is_read = False

        # The body is tagged only when the app asks for it, so a request that the app refuses costs nothing.
        async def receive_tagged() -> Message:
            nonlocal is_read
            if is_read:
                return await receive()
            is_read = True
            chunks = []
            while True:
                message = await receive()
                if message["type"] != "http.request":
                    return message
                chunks.append(message.get("body", b""))
                if not message.get("more_body"):
                    break
            body = b"".join(chunks)
            with self._failures.guarded("request not tagged"):
                body = await self._off_loop(self._tag, scope, body, exchange)
            return {"type": "http.request", "body": body, "more_body": False}

        async def read_and_send(message: Message) -> None:
            if message.get("status", 200) != 200 or response.unread_bytes > _MAX_UNREAD_BYTES:
                listeners.clear()
            if listeners and message["type"] == "http.response.body":
                try:
                    await self._read_reply(response, message, listeners)
                except Exception as error:
                    self._failures.add("reply not followed", error)
                    listeners.clear()
            if exchange.usage and exchange.usage.takes(message):
                for each in await self._off_loop(exchange.usage.filled, message):
                    await send(each)
            else:
                await send(message)

        # The tags change the body's length.
        scope["headers"] = [header for header in scope["headers"] if header[0] != b"content-length"]
        try:
            await self._app(scope, receive_tagged, read_and_send)
        finally:
            if exchange.own_session and self._feeder:
                self._feeder.close(exchange.own_session)

    async def _relay_call(self, method: str, scope: Message, receive: Receive) -> relay.Answer:
        body = await asgi.read_body(receive, relay.MAX_BODY_BYTES)
        if body is None:
            return relay.refusal(413, f"the limit is {relay.MAX_BODY_BYTES >> 20} MiB")
        keys = self._server_of(scope).api_keys
        # A router may drop the headers, so a call without a key there must prove one in its body.
        keys_to_prove = () if identity.has_key(asgi.headers_of(scope), keys) else keys
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._relay.threads, self._relay.answer, method, body, keys_to_prove)

    async def _off_loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def _read_reply(self, response: ReplyReader, message: Message, listeners: list[OnReply]) -> None:
        chunk = message.get("body", b"")
        is_last = not message.get("more_body")
        if response.unread_bytes + len(chunk) > _MAX_INLINE_BYTES:
            await self._off_loop(functools.partial(response.feed, chunk, is_last=is_last))
        else:
            response.feed(chunk, is_last=is_last)
        # The listeners run before the client gets the response's end, since its next request may follow at once.
        while listeners and (is_last or response.is_done):
            await self._off_loop(listeners.pop(), response)

    def _tag(self, scope: Message, raw: bytes, exchange: _Exchange) -> bytes:
        """Returns the body that vLLM gets: `raw` with its session's tags or an opt-out, or else unchanged."""
        try:
            body = json.loads(raw)
            sampling = body["sampling_params"] if scope["path"].endswith(_TOKEN_ROUTE) else None
            arguments = {**(body.get("vllm_xargs") or {}), **((sampling or {}).get("extra_args") or {})}
        except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
            return raw  # The body has the wrong shape. That is no failure of ours, and vLLM will name it.
        server = self._server_of(scope)
        headers = asgi.headers_of(scope)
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
            session = self._join_session(server, headers, seen, request, len(raw), exchange)
            arguments |= session.as_arguments()
        if sampling is None:
            return _with_fields(raw, body, {"vllm_xargs": arguments})
        return _with_fields(raw, body, {"sampling_params": sampling | {"extra_args": arguments}})

    def _join_session(
        self,
        server: Server,
        headers: dict[str, str],
        body: dict[str, Any],
        request: Request,
        size: int,
        exchange: _Exchange,
    ) -> Tags:
        """Returns the request's tags, queues its text for the sidecar, and notes the response's work in `exchange`."""
        found = identity.identify(headers, body, self._rule)
        group = found.group if self._rule.admits_group(found.group) else ""
        if group != found.group:
            # The group stays in the request's tags, from which the sidecar counts ignored groups.
            self._failures.add("group ignored", GROUP_ADVICE)
        recorded = found
        if not found.secret:  # A secret names a session. Without one, the request's earlier messages identify it.
            claim = self._lineage.claim(identity.caller(headers, body) + group, request)
            if not body.get("background"):  # A background request runs on after its response has ended.
                exchange.listeners.append(functools.partial(self._lineage.offer, claim, request))
            recorded = found._replace(secret=claim.secret)
            # Most first requests have no second, so they leave no session behind.
            will_go_on = not request.is_single_first_call or (request.tools and request.has_files)
            needs_session = claim.is_continued or found.group or will_go_on
            found = recorded if needs_session else found._replace(is_first_call=True)
        if not found.secret and (request.prediction or request.has_files):
            found = found._replace(secret=secrets.token_hex(16), is_first_call=False)
            exchange.own_session = found
        if request.prediction and server.encode:
            exchange.usage = PredictionUsage(request.prediction, server.encode, self._failures)
        if self._recorder and not request.has_token_ids and found.role != tags.DOCTOR_ROLE:
            exchange.listeners.append(functools.partial(self._recorder.put, recorded, server.model, body))
        if found.secret:
            with self._feeder_lock:
                self._feeder = self._feeder or Feeder(self._settings.socket, server.formats, self._failures)
            self._feeder.put(found, request, size)
        return found


def _with_fields(raw: bytes, body: dict[str, Any], fields: dict[str, Any]) -> bytes:
    """Returns the JSON object `raw`, which parses to `body`, with `fields` added or replaced."""
    trimmed = raw.rstrip()
    is_utf8 = trimmed.endswith(b"}") and b"\0" not in raw[:4]  # JSON may also come as UTF-16.
    if not (body and is_utf8):
        return json.dumps(body | fields).encode()
    # JSON's last value for a key wins, so the client's own bytes stay as they are.
    return b"".join([trimmed[:-1], b",", json.dumps(fields)[1:].encode()])
