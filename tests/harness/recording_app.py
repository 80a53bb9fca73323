"""The middleware on a real socket, in front of an app that records what reaches it."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import threading
import uuid
from types import SimpleNamespace
from unittest import mock

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware as Layer
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from agspec_adapters.engine.connection import Connection
from agspec_adapters.failures import Failures
from agspec_adapters.vllm.middleware import Middleware
from agspec_proto.tags import Tags, is_off
from agspec_proto.v1.engine_pb2 import RegisterEngineRequest
from harness import eventually
from harness.sidecars import in_process


class App:
    """A request's `metadata` scripts its reply: `say` is the text, and with `call` it has a tool call too."""

    def __init__(self):
        self.bodies = []
        self.on_request = lambda tags: None
        self.release = threading.Event()
        self.release.set()

    @property
    def tags(self):
        body = json.loads(self.bodies[-1])
        return (
            body["sampling_params"].get("extra_args", {}) if "sampling_params" in body else body.get("vllm_xargs", {})
        )

    async def refuse(self, request):
        """As vLLM does without the middleware."""
        self.bodies.append(await request.body())
        return Response(status_code=404)

    async def answer(self, request):
        if request.headers.get("authorization") == "Bearer wrong":
            return Response(status_code=401)
        self.bodies.append(await request.body())
        try:
            body = dict(json.loads(self.bodies[-1]))
        except (ValueError, TypeError):
            return Response(b"bad", 400)
        self.on_request(self.tags)
        script = body.get("metadata") or {}
        message = {"role": "assistant", "content": script.get("say", "")}
        if script.get("call"):
            message["tool_calls"] = [{"id": f"chatcmpl-tool-{secrets.token_hex(8)}", "function": {"name": "bash"}}]
        if not body.get("stream"):
            texts = [message["content"], *script.get("others_say", ())]
            choices = [{"message": message | {"content": text}, "text": text} for text in texts]
            return JSONResponse({"id": body.get("request_id") or f"resp_{uuid.uuid4()}", "choices": choices})

        async def chunks():
            for delta in (message | {"content": message["content"][:2]}, {"content": message["content"][2:]}):
                yield f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n"
                await asyncio.to_thread(self.release.wait, 30)
            yield "data: [DONE]\n\n"

        return StreamingResponse(chunks())


@contextlib.contextmanager
def replica(folder, tokenizer, **options):
    """The same with a `sidecar` of its own, which counts the requests as an engine's."""
    folder.mkdir(exist_ok=True)
    with in_process(folder, tokenizer) as sidecar, contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, AGSPEC_SOCKET=str(sidecar.socket)):
            app = stack.enter_context(serving(**options))
        engine = Connection(sidecar.engine_socket, RegisterEngineRequest(), Failures(logging.root))
        stack.callback(engine.close)
        app.sidecar = sidecar
        app.on_request = lambda tags: is_off(tags) or engine.start_request(0, Tags.of(tags), [1])
        yield app


@contextlib.contextmanager
def serving(tool_parser="hermes", installed=1, api_key=None, tls=(None, None)):
    """Yields the app, with a `client` for it."""

    def models(request):
        if api_key and request.headers.get("authorization", "").removeprefix("Bearer ") not in api_key:
            return Response(status_code=401)
        return JSONResponse({"data": [{"id": "m"}]})

    app = App()
    routes = [
        Route("/health", lambda _: Response()),
        Route("/v1/models", models),
        Route("/v1/agspec/{method}", app.refuse, methods=["GET", "POST"]),
        Route("/{route:path}", app.answer, methods=["POST"]),
    ]
    web = Starlette(routes=routes, middleware=[Layer(Middleware)] * installed)
    web.state.args = SimpleNamespace(tool_call_parser=tool_parser, api_key=api_key)
    server = uvicorn.Server(
        uvicorn.Config(web, host="127.0.0.1", port=0, log_level="error", ssl_certfile=tls[0], ssl_keyfile=tls[1])
    )
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    eventually(lambda: server.started)
    port = server.servers[0].sockets[0].getsockname()[1]
    app.url = f"http{'s' if tls[0] else ''}://127.0.0.1:{port}/v1"
    try:
        with httpx.Client(base_url=app.url, trust_env=False, timeout=30) as app.client:
            yield app
    finally:
        app.release.set()
        server.should_exit = True
        thread.join()
