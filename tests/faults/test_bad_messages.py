"""Out-of-order, repeated and malformed messages, on both transports, beside a session that must carry on."""

import contextlib
import logging

import grpc
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from agspec_adapters import Session
from agspec_adapters.engine.connection import Connection
from agspec_adapters.failures import Failures
from agspec_proto import endpoints, lane
from agspec_proto.tags import Tags
from agspec_proto.v1 import engine_pb2, sessions_pb2, sessions_pb2_grpc
from harness import SOURCE
from harness.sidecars import in_process

Code = grpc.StatusCode
names = st.sampled_from(["a", "b"])
small = st.integers(0, 3)
words = small | st.sampled_from([64, 2**31, 2**32 - 1])
texts = st.sampled_from(["", SOURCE, "\0", "1\ta\n2\tb\n3\tc", "--- a\n+++ a\n@@\n-x\n+y\n"]) | st.text(max_size=9)
events = st.one_of(
    st.just({}),
    st.builds(
        lambda kind, path, text: {kind: {"path": path, "text": text}},
        st.sampled_from(["file_opened", "file_edited", "tool_output"]),
        texts,
        texts,
    ),
    st.builds(lambda path: {"file_deleted": {"path": path}}, texts),
)


def code_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


@pytest.mark.parametrize("lane_version", [lane.VERSION, 0])
def test_every_message_gets_the_documented_answer(folder, tokenizer, lane_version):
    rounds = iter(range(10**6))

    class Client(RuleBasedStateMachine):
        @initialize()
        def start(self):
            self.prefix = f"{next(rounds):020}"
            self.opened, self.closed, self.connection = set(), set(), None
            self.reconnect()

        def teardown(self):
            self.connection.close()
            assert sidecar.draft(bystander.secret, "def parse_header").text.startswith("(line")

        @rule()
        def reconnect(self):
            if self.connection:
                self.connection.close()
                self.connection.transport.close()
            registration = engine_pb2.RegisterEngineRequest(lane_version=lane_version)
            self.connection = Connection(sidecar.engine_socket, registration, Failures(logging.getLogger()))
            self.offsets = {}

        @rule(name=names, edit=small, calls=small)
        def open(self, name, edit, calls):
            request = sessions_pb2.OpenSessionRequest(
                secret=self.prefix + name, edit_format=edit, tool_call_format=calls
            )
            expected = Code.FAILED_PRECONDITION if name in self.closed else Code.OK
            assert code_of(lambda: stub.OpenSession(request, timeout=30)) == expected
            self.opened |= {name} - self.closed

        @rule(name=names)
        def close(self, name):
            stub.CloseSession(sessions_pb2.CloseSessionRequest(secret=self.prefix + name), timeout=30)
            self.closed.add(name)
            self.opened.discard(name)

        @rule(name=names, event=events)
        def send_twice(self, name, event):
            requests = [sessions_pb2.StreamEventsRequest(secret=self.prefix + name, **event)] * 2
            expected = Code.OK if name in self.opened else Code.NOT_FOUND
            assert code_of(lambda: list(stub.StreamEvents(iter(requests), timeout=30))) == expected

        @rule(data=st.binary(max_size=12))
        def send_no_protobuf(self, data):
            call = channel.unary_unary("/agspec.v1.SessionService/OpenSession")
            assert code_of(lambda: call(data, timeout=30)) in (Code.INTERNAL, Code.INVALID_ARGUMENT)

        @rule(number=small, name=names, prompt=st.lists(words, max_size=50))
        def start_request(self, number, name, prompt):
            is_valid = all(token < 2**31 for token in prompt)
            code = code_of(lambda: self.connection.start_request(number, Tags(self.prefix + name), prompt))
            assert code == (Code.OK if is_valid else Code.INVALID_ARGUMENT)
            self.offsets |= {number: 0} if is_valid else {}

        @rule(
            rows=st.dictionaries(small, st.tuples(st.lists(small, max_size=4), st.none() | words, words, words, small)),
            timing=st.tuples(*[words] * 5),
        )
        def step(self, rows, timing):
            step, lost = lane.Step(7, timing=lane.Timing(*timing)), []
            for number, (tokens, offset, verified, limit, ending) in rows.items():
                known = self.offsets.pop(number, None)
                offset = known or 0 if offset is None else offset
                if offset != known:
                    lost.append(number)
                elif ending < 3:
                    self.offsets[number] = offset + len(tokens)
                columns = ("request_ids", "offsets", "token_counts", "verified_lens", "max_draft_lens", "finished")
                for column, value in zip(
                    columns, (number, offset, len(tokens), verified, limit, ending // 3), strict=True
                ):
                    getattr(step, column).append(value)
                step.tokens += tokens
            self.connection.transport.send(step)
            answer = self.connection.transport.receive(30)
            assert answer.lost_request_ids == lost
            assert all(length <= limit for length, limit in zip(answer.draft_lens, step.max_draft_lens, strict=True))

        @rule(step=st.sampled_from([lane.Step(1, [1]), lane.Step(1, tokens=[1]), lane.Step(1, *[[0, 0]] * 6)]))
        def malformed_step(self, step):
            self.connection.transport.send(step)
            with pytest.raises(ConnectionError):
                self.connection.transport.receive(30)
            self.reconnect()

    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(in_process(folder, tokenizer))
        channel = stack.enter_context(endpoints.connect(sidecar.socket))
        stub = sessions_pb2_grpc.SessionServiceStub(channel)
        bystander = stack.enter_context(Session(sidecar.socket))
        bystander.open_file("a.py", SOURCE)
        assert bystander.wait_indexed()
        run_state_machine_as_test(Client, settings=settings(max_examples=25, stateful_step_count=30))
