"""Sidecars on real sockets: the real one, and one that drafts what a test tells it to."""

import contextlib
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor

import grpc

from agspec_core import _native
from agspec_core.policies.paper import PaperSettings
from agspec_proto import endpoints, lane
from agspec_proto.v1 import engine_pb2, engine_pb2_grpc, sessions_pb2_grpc
from agspec_sidecar import daemon


class Stubs:
    """Opens a channel for each use, so that it outlives a restart."""

    def __init__(self, folder):
        self.socket = folder / "sidecar.sock"
        self.engine_socket = endpoints.engine_socket(self.socket)

    @property
    def sessions(self):
        return sessions_pb2_grpc.SessionServiceStub(endpoints.connect(self.socket))

    @property
    def engine(self):
        return engine_pb2_grpc.EngineServiceStub(endpoints.connect(self.engine_socket))

    def draft(self, secret, context):
        return self.engine.DraftText(engine_pb2.DraftTextRequest(secret=secret, context=context), timeout=10)

    def status(self):
        return self.engine.GetStatus(engine_pb2.GetStatusRequest(), timeout=10)

    def accepted(self, corpus=None):
        return sum(tally.accepted_tokens for tally in self.status().tallies if corpus in (None, tally.corpus))


@contextlib.contextmanager
def in_process(folder, tokenizer=None, **options):
    stubs = Stubs(folder)
    with daemon.serving(daemon.Config(stubs.socket, stubs.engine_socket, tokenizer=tokenizer, **options)):
        yield stubs


def paper(corpus=None):
    """The options of `in_process` for that policy."""
    return {"policy": PaperSettings().policy(corpus), "index_kind": _native.IndexKind.sam}


class Scripted(engine_pb2_grpc.EngineServiceServicer):
    """`draft(tokens so far, longest allowed)` gives each draft, and `spoil(response)` may ruin a step."""

    def __init__(self, draft, spoil=None, lane_path="", lane_version=lane.VERSION):
        self.lane_version = lane_version
        self.draft = draft
        self.spoil = spoil
        self.lane_path = lane_path
        self.requests = {}
        self.starts = []
        self.steps = []
        self.gate = threading.Event()
        self.gate.set()

    def RegisterEngine(self, request, context):
        return engine_pb2.RegisterEngineResponse(engine_id=1, lane_path=self.lane_path, lane_version=self.lane_version)

    def StartRequest(self, request, context):
        self.requests[request.request_id] = array("I", request.prompt).tolist()
        self.starts.append(request)
        return engine_pb2.StartRequestResponse()

    def Step(self, request_iterator, context):
        for step in request_iterator:
            response = engine_pb2.StepResponse(step=step.step)
            tokens = list(step.tokens)
            for request_id, count, limit in zip(step.request_ids, step.token_counts, step.max_draft_lens, strict=True):
                self.requests[request_id] += tokens[:count]
                del tokens[:count]
                draft = self.draft(self.requests[request_id], limit) if limit else []
                response.draft_lens.append(len(draft))
                response.match_lens.append(1)
                response.corpora.append(engine_pb2.CORPUS_SESSION)
                response.forms.append(engine_pb2.FORM_RAW)
                response.tokens.extend(draft)
            if step.request_ids:
                self.steps.append(step)
                self.gate.wait(60)
                if self.spoil:
                    self.spoil(response)
            yield response

    @contextlib.contextmanager
    def serving(self, socket):
        server = grpc.server(ThreadPoolExecutor(8), options=endpoints.MESSAGE_OPTIONS)
        engine_pb2_grpc.add_EngineServiceServicer_to_server(self, server)
        server.add_insecure_port(endpoints.grpc_target(socket))
        server.start()
        try:
            yield self
        finally:
            self.gate.set()
            server.stop(None).wait()
