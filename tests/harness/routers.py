"""vLLM's router as the manual sets it up, and relays that stand for several replicas of one server."""

import contextlib
import os
import re
import socket
import socketserver
import subprocess
import threading

import httpx

from agspec_cli.processes import stop
from harness import ROOT, eventually, free_port
from harness.scaffolds import QUIET, environment_of


def code_blocks(page, heading):
    """The blocks under a heading of the manual, by language."""
    section = re.split(r"\n#+ ", (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2])[0]
    return dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL))


def start(stack, command, url, key, **variables):
    stack.callback(stop, subprocess.Popen(command, env=os.environ | QUIET | variables, stdout=subprocess.DEVNULL))

    def is_up():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/v1/models", headers={"Authorization": f"Bearer {key}"}).is_success

    eventually(is_up, 120)
    return url


def start_router(stack, replica_urls, key):
    command = code_blocks("team.md", "vLLM's router")["sh"].strip()
    for number, url in enumerate(replica_urls, 1):
        command = command.replace(f"http://gpu-{number}:8000", url.removesuffix("/v1"))
    port = free_port()
    command += f" --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    command = f"exec {environment_of('router')}/bin/{command}"
    return start(stack, ["sh", "-c", command], f"http://127.0.0.1:{port}", key, VLLM_API_KEY=key)


@contextlib.contextmanager
def relay(port):
    """Passes connections on to a port of this machine. Yields its own URL, and the paths that were posted to."""
    posts = []

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                posts.extend(re.findall(rb"\APOST (\S+) HTTP", data))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server:
                threading.Thread(target=copy, args=(self.request, server), daemon=True).start()
                copy(server, self.request)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True

    with Server(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listening.server_address[1]}", posts
        finally:
            listening.shutdown()
