"""A chat server on loopback that says the lines of a script, and asks a real sidecar what it would have drafted."""

import contextlib
import http.server
import json
import secrets
import threading
import time
from dataclasses import dataclass, field

import grpc

from agspec_proto.v1 import engine_pb2


@dataclass
class Line:
    text: str = ""
    tool: str = ""
    arguments: dict = field(default_factory=dict)
    probe: str = ""
    """The reply up to some point, as the model would spell it. The draft after it is recorded."""


@dataclass
class Heard:
    tags: dict
    headers: dict
    body: dict
    draft: engine_pb2.DraftTextResponse | None

    @property
    def role(self):
        return self.tags.get("agspec_role")

    @property
    def secret(self):
        return self.tags.get("agspec_secret")


def _draft(sidecar, secret, context):
    """Adapters do not wait for indexing, so this does."""
    deadline, draft = time.monotonic() + 15, None
    while sidecar and time.monotonic() < deadline and not (draft and draft.match_len > 8):
        with contextlib.suppress(grpc.RpcError):
            draft = sidecar.draft(secret, context)
        time.sleep(0.05)
    return draft


@contextlib.contextmanager
def serving(script, sidecar, is_aside=lambda body: False):
    """Yields the base URL, and the list of requests. `sidecar` is None if it is dead.

    A request for which `is_aside` holds gets a short reply, and is not listed.
    """
    heard = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            line, tags = script[min(len(heard), len(script) - 1)], body.get("vllm_xargs", {})
            line = Line("Aside.") if is_aside(body) else line
            draft = _draft(sidecar, tags.get("agspec_secret", ""), line.probe) if line.probe else None
            headers = {name.lower(): value for name, value in self.headers.items()}
            heard.extend([] if is_aside(body) else [Heard(tags, headers, body, draft)])
            message = {"role": "assistant", "content": line.text}
            if line.tool:
                function = {"name": line.tool, "arguments": json.dumps(line.arguments)}
                message["tool_calls"] = [
                    {"id": f"call_{secrets.token_hex(8)}", "type": "function", "function": function}
                ]
            choice = {"index": 0, "finish_reason": "tool_calls" if line.tool else "stop", "message": message}
            usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
            reply = {"id": secrets.token_hex(8), "object": "chat.completion", "created": 1, "model": "m"}
            data = json.dumps(reply | {"choices": [choice], "usage": usage}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", heard
        finally:
            server.shutdown()
