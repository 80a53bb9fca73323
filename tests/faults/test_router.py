"""deploy/haproxy.cfg in front of small HTTP servers that say their names. Only its name server is replaced."""

import contextlib
import http.server
import itertools
import os
import socket
import socketserver
import ssl
import struct
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from agspec_cli.processes import spawn, stop
from agspec_proto.tags import session_id
from harness import ROOT, eventually, free_port
from harness.servers import LOOPBACK, post

pytestmark = pytest.mark.slow
STALL_S = 6
DEFAULT_HOLD_S = 30  # How long HAProxy bears a DNS fault, unless it is told otherwise.
RETRIES_S = 6  # It tries several times before a fault counts.
DNS_FAULTS = {"time-out": None, "SERVFAIL": 2, "REFUSED": 5, "NXDOMAIN": 3, "no records": 0}
BOTH = {b"one", b"two"}


def start(server):
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    return server


def close(server):
    server.shutdown()
    server.server_close()


class Replica:
    """An engine's port, and a sidecar's behind TLS."""

    def __init__(self, name, tls):
        self.name, self.tls, self.stalled_until = name, tls, 0
        self.host, self.ports = "127.0.0.1", (free_port(), free_port())

    def start(self):
        replica = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                time.sleep(max(0, replica.stalled_until - time.monotonic()))
                with contextlib.suppress(OSError):
                    self.send_response(200)
                    self.send_header("Content-Length", len(replica.name))
                    self.end_headers()
                    time.sleep(float(self.headers.get("X-Seconds", 0)))
                    self.wfile.write(replica.name)

            def do_POST(self):
                self.rfile.read(int(self.headers["Content-Length"]))
                self.do_GET()

            def log_message(self, *arguments):
                pass

        engine, sidecar = (http.server.ThreadingHTTPServer((self.host, port), Handler) for port in self.ports)
        sidecar.socket = self.tls.wrap_socket(sidecar.socket, server_side=True)
        self.servers = start(engine), start(sidecar)

    def stop(self):
        for server in self.servers:
            close(server)


class NameServer(socketserver.UDPServer):
    """Knows each replica as NAME.test."""

    def __init__(self, replicas):
        super().__init__(("127.0.0.1", 0), None)
        self.replicas, self.fault = {replica.name: replica for replica in replicas}, None

    def finish_request(self, request, client):
        query, connection = request
        if (code := DNS_FAULTS.get(self.fault, 0)) is None:
            return
        question, record = query[12 : query.index(0, 12) + 5], b""
        if not self.fault and question.endswith(b"\0\1\0\1"):  # For an IPv4 address.
            host = self.replicas[question[1 : 1 + question[0]]].host
            record = struct.pack("!HHHIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(host)
        header = query[:2] + struct.pack("!5H", 0x8180 | code, 1, bool(record), 0, 0)
        connection.sendto(header + question + record, client)


class Fleet:
    def __init__(self, folder, stack):
        self.folder, self.stack, pem = folder, stack, folder / "tls.pem"
        pem.write_text((folder / "cert.pem").read_text() + (folder / "key.pem").read_text())
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(pem)
        self.replicas = Replica(b"one", tls), Replica(b"two", tls)
        self.dns = start(NameServer(self.replicas))
        stack.callback(close, self.dns)
        self.variables = {name: f"127.0.0.1:{free_port()}" for name in ("COMPLETIONS_BIND", "EVENTS_BIND")}
        self.variables |= {"TLS_PEM": str(pem), "TLS_CA": f"{folder}/cert.pem"}
        for number, replica in enumerate(self.replicas, 1):
            replica.start()
            stack.callback(replica.stop)
            for kind, port in zip(("ENGINE", "SIDECAR"), replica.ports, strict=True):
                self.variables[f"{kind}_{number}"] = f"{replica.name.decode()}.test:{port}"
        self.url = f"http://{self.variables['COMPLETIONS_BIND']}"
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=folder / "cert.pem"))
        self._events = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)

    def start_router(self):
        text, path = (ROOT / "deploy/haproxy.cfg").read_text(), self.folder / "haproxy.cfg"
        path.write_text(text.replace("parse-resolv-conf", f"nameserver ours 127.0.0.1:{self.dns.server_address[1]}"))
        self.stack.callback(stop, spawn(["haproxy", "-db", "-n", "200", "-f", path], os.environ | self.variables))

    def health(self):
        try:
            return LOOPBACK.open(f"{self.url}/router-health", timeout=10).status
        except OSError as error:
            return getattr(error, "code", None)

    def ask(self, headers, path="/v1/completions"):
        return post(self.url + path, {}, headers)

    def routes(self, header="x-session-id", name="session"):
        return [self.ask({header: f"{name} {n}"}) for n in range(16)]

    def event_routes(self):
        url = f"https://{self.variables['EVENTS_BIND']}"
        requests = (urllib.request.Request(url, headers={"x-session-id": f"session {n}"}) for n in range(16))
        return [self._events.open(request, timeout=10).read() for request in requests]

    def wait_for(self, names):
        """Until new sessions go to just these replicas."""

        def is_so():
            with contextlib.suppress(OSError):
                return set(self.routes(name=f"new {next(rounds)}")) == names

        rounds = itertools.count(time.monotonic_ns())
        eventually(is_so)


@pytest.fixture
def unrouted(folder, tls):
    with contextlib.ExitStack() as stack:
        yield Fleet(folder, stack)


@pytest.fixture
def fleet(unrouted):
    unrouted.start_router()
    unrouted.wait_for(BOTH)
    return unrouted


def test_every_header_that_names_a_session_routes_it(fleet):
    for header in ("x-session-affinity", "session_id", "session-id", "x-session-id"):
        assert fleet.routes(header) == fleet.event_routes()


def test_requests_go_where_their_files_do_which_is_by_the_group_if_there_is_one(fleet):
    seen = set()
    for number in range(24):
        secret, group = session_id(str(number)), f"a group, v1.{number}.agspec-x"
        alone = [{"X-AgSpec-Secret": secret}, {"X-AgSpec-Secret": secret, "X-AgSpec-Group": ""}]
        in_group = [
            {"X-AgSpec-Secret": secret, "X-AgSpec-Group": group, "X-Session-ID": session_id(group)},
            {"X-AgSpec-Secret": secret, "X-AgSpec-Group": group},
        ]
        for key, forms in ((secret, alone), (group, in_group)):
            seen.add(files := fleet.ask({"X-Session-ID": session_id(key)}, "/v1/agspec/StreamEvents"))
            # Twice, as requests that the router cannot place take turns.
            assert [headers for headers in forms if {fleet.ask(headers), fleet.ask(headers)} != {files}] == []
    assert seen == BOTH


def test_it_needs_neither_grpc_nor_names(unrouted):
    kept = {name: value for name, value in unrouted.variables.items() if name.startswith(("COMPLETIONS", "ENGINE"))}
    unrouted.variables = {name: f"127.0.0.1:{value.split(':')[1]}" for name, value in kept.items()}
    unrouted.dns.fault = "time-out"
    unrouted.start_router()
    eventually(lambda: unrouted.health() == 200)
    assert set(unrouted.routes()) == BOTH


def test_a_stalled_replica_keeps_its_live_requests(fleet):
    before = fleet.routes()
    for replica in fleet.replicas:
        replica.stalled_until = time.monotonic() + STALL_S
    assert fleet.routes() == before


def test_a_replica_that_returns_takes_new_sessions_and_leaves_the_moved_ones(fleet):
    assert set(fleet.routes()) == BOTH
    fleet.replicas[0].stop()
    time.sleep(3)  # Until the router has marked it down.
    assert set(fleet.routes()) == {b"two"}
    fleet.replicas[0].start()
    fleet.wait_for(BOTH)
    assert set(fleet.routes()) == {b"two"}


def test_a_dns_outage_fails_no_request_and_a_new_address_is_followed_after_it(fleet):
    before = fleet.routes()
    # A hold counts from the last good answer, so one wait serves all the faults.
    phases = [("time-out", DEFAULT_HOLD_S), *((fault, RETRIES_S) for fault in DNS_FAULTS)]
    with ThreadPoolExecutor() as pool:
        long_reply = pool.submit(fleet.ask, {"x-session-id": "session 0", "X-Seconds": sum(s for _, s in phases)})
        for fleet.dns.fault, seconds in phases:
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                assert fleet.routes() == fleet.event_routes() == before
                time.sleep(1)
        assert long_reply.result() == before[0]

    first = fleet.replicas[0]
    first.stop()
    first.host, fleet.dns.fault = "127.0.0.2", None
    first.start()
    fleet.wait_for(BOTH)
    eventually(lambda: fleet.event_routes() == before)


def test_a_router_that_starts_in_a_dns_outage_is_not_ready_until_it_ends(unrouted):
    unrouted.dns.fault = "time-out"
    unrouted.start_router()
    assert eventually(unrouted.health) == 503
    unrouted.dns.fault = None
    eventually(lambda: unrouted.health() == 200)
    assert set(unrouted.routes()) <= BOTH
