import logging
import random
import socket
from array import array

import grpc
import pytest

from agspec_adapters.engine.connection import Connection
from agspec_adapters.engine.transports import FastLane, GrpcStream
from agspec_adapters.failures import Failures
from agspec_core.text.tokenizer import load_tokenizer, tokenizer_file
from agspec_proto import lane
from agspec_proto.tags import Tags
from agspec_proto.v1 import engine_pb2 as pb
from harness import SMOL, SOURCE, eventually
from harness.sidecars import in_process, paper


def connect(sidecar, lane_version=lane.VERSION):
    registration = pb.RegisterEngineRequest(lane_version=lane_version)
    return Connection(sidecar.engine_socket, registration, Failures(logging.getLogger()))


def decode_a_batch(connection):
    """Steps 40 requests, in 4 sessions, through seeded text. Returns every answer."""
    chance = random.Random(1)
    offsets = dict.fromkeys(range(40), 0)
    for request in offsets:
        prompt = [chance.randrange(6) for _ in range(300)]
        connection.start_request(request, Tags(f"{request % 4:032}", f"role-{request % 3}"), prompt)
    answers, drafts = [], {}
    for number in range(1, 60):
        step = lane.Step(number, draft_budget=chance.randrange(60), timing=lane.Timing(9000 + number, 20, 5, 9, 7000))
        step.gain = lane.Gain(9000, 9500 + number, 100)
        for request in chance.sample(sorted(offsets), chance.randrange(40)):
            draft = drafts.get(request, [])
            written = [*draft[: chance.randrange(8)], chance.randrange(6)]
            step.request_ids.append(request)
            step.offsets.append(offsets[request])
            step.token_counts.append(len(written))
            step.verified_lens.append(len(draft))
            step.max_draft_lens.append(chance.randrange(30))
            step.finished.append(int(chance.random() < 0.01))
            step.tokens += written
            if number % 2:
                step.proposal_lens.append(chance.randrange(4))
                step.proposals += chance.choices(range(6), k=step.proposal_lens[-1])
            offsets[request] += len(written)
        connection.transport.send(step)
        answers.append(connection.transport.receive(10))
        tokens = iter(answers[-1].tokens)
        for request, length in zip(step.request_ids, answers[-1].draft_lens, strict=True):
            drafts[request] = [next(tokens) for _ in range(length)]
    return answers


def test_a_step_over_grpc_merges_a_proposal_and_gives_each_tokens_chance(folder):
    with in_process(folder) as sidecar:
        stub, text = sidecar.engine, array("I", range(100, 200))
        registered = stub.RegisterEngine(pb.RegisterEngineRequest())
        stub.StartRequest(pb.StartRequestRequest(engine_id=registered.engine_id, prompt=text.tobytes()))
        columns = {name: [0] for name in ("request_ids", "offsets", "verified_lens", "finished")}
        step = pb.StepRequest(
            engine_id=registered.engine_id, token_counts=[1], tokens=[7], max_draft_lens=[5], **columns
        )
        step.MergeFrom(pb.StepRequest(proposal_lens=[3], proposals=text[40:43], drafter_accepted_tokens=2))
        (answer,) = stub.Step(iter([step]))
        assert registered.merges
        assert len(answer.chances) == len(answer.tokens) > 3
        assert answer.tokens == text[40 : 40 + len(answer.tokens)].tolist()
        assert all(0 < chance < 1 for chance in answer.chances)
        assert sidecar.status().drafter_accepted_tokens == 2


@pytest.mark.parametrize("learned", [False, True])
def test_the_fast_lane_and_the_stream_give_identical_drafts(folder, learned):
    answers, saved = {}, set()
    for lane_version in (lane.VERSION, 0):
        options = {} if learned else paper()
        with in_process(folder / str(lane_version), **options) as sidecar:
            connection = connect(sidecar, lane_version)
            answers[type(connection.transport)] = decode_a_batch(connection)
            saved.add((sidecar.status().estimated_saved_seconds, sidecar.status().speedup.high))
            connection.close()
    assert answers[FastLane] == answers[GrpcStream]
    assert len(saved) == 1
    assert all(saved.pop())
    assert sum(len(answer.tokens) for answer in answers[FastLane]) > 500
    assert any(answer.lost_request_ids for answer in answers[FastLane])


def test_a_plugin_of_another_release_is_refused(sidecar):
    with pytest.raises(grpc.RpcError, match="different releases"):
        connect(sidecar, lane.VERSION - 1)
    assert sidecar.status().engine_refusal == lane.MISMATCH


def test_a_step_larger_than_the_sockets_buffer_goes_through(sidecar):
    connection = connect(sidecar)
    connection.start_request(1, Tags(), [5])
    tokens = [*range(10, 300_000), *range(10, 50)]
    connection.transport.send(lane.Step(1, [1], [0], [len(tokens)], [0], [8], [0], tokens))
    assert connection.transport.receive(30).tokens[:1] == [50]


@pytest.mark.parametrize(
    "words", [[2**32 - 1], [1, 7], [11, 7, 2**31, *[0] * 9], [19, 7, 1, *[0] * 9, 1, 0, 5, 0, 8, 0, 0, 3]]
)
def test_a_malformed_frame_closes_only_that_lane(sidecar, words):
    healthy = connect(sidecar)
    registered = sidecar.engine.RegisterEngine(pb.RegisterEngineRequest(lane_version=lane.VERSION))
    with socket.socket(socket.AF_UNIX) as raw:
        raw.settimeout(10)
        raw.connect(registered.lane_path)
        raw.sendall(lane.GREETING.pack(registered.engine_id) + array("I", words).tobytes())
        assert raw.recv(1) == b""
    healthy.transport.send(lane.Step(3))
    assert healthy.transport.receive(10).step == 3


def test_malformed_calls_say_why(sidecar):
    engine_id = sidecar.engine.RegisterEngine(pb.RegisterEngineRequest()).engine_id
    with pytest.raises(grpc.RpcError, match="not 32-bit token ids"):
        sidecar.engine.StartRequest(pb.StartRequestRequest(engine_id=engine_id, prompt=b"abc"))
    with pytest.raises(grpc.RpcError, match="RegisterEngine again"):
        sidecar.engine.StartRequest(pb.StartRequestRequest(engine_id=engine_id ^ 1))
    with pytest.raises(grpc.RpcError, match="every column"):
        list(sidecar.engine.Step(iter([pb.StepRequest(engine_id=engine_id, request_ids=[1])])))


def test_an_engine_that_leaves_takes_its_requests_with_it(sidecar):
    connection = connect(sidecar)
    connection.start_request(1, Tags(), [1, 2, 3])
    assert (sidecar.status().engines, sidecar.status().running_requests) == (1, 1)
    connection.close()
    eventually(lambda: sidecar.status().engines == 0)
    assert sidecar.status().running_requests == 0


@pytest.mark.parametrize(("name", "field"), [("tekken", "tekken_json"), (SMOL, "hugging_face_json")])
def test_the_tokenizer_is_learned_only_if_it_passes_the_probe(folder, name, field):
    tokens = load_tokenizer(name).encode(SOURCE)
    request = pb.RegisterEngineRequest(**{field: tokenizer_file(name).read_bytes()}, probe_text=SOURCE)
    with in_process(folder) as sidecar:
        request.probe_tokens[:] = tokens[1:]
        with pytest.raises(grpc.RpcError, match="does not reproduce"):
            sidecar.engine.RegisterEngine(request)
        assert not sidecar.status().has_tokenizer
        request.probe_tokens[:] = tokens
        sidecar.engine.RegisterEngine(request)
        assert sidecar.status().has_tokenizer
