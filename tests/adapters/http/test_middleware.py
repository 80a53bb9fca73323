import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from agspec_adapters.http.identity import identify
from agspec_adapters.vllm.failures import PluginFailures
from agspec_core.text.forms import Form
from agspec_proto.endpoints import MAX_EVENT_CHARS
from agspec_proto.lineage.joining import Rule
from agspec_proto.tags import Tags, session_id
from agspec_proto.v1 import engine_pb2 as pb
from harness import SOURCE, eventually, recording_app
from harness.scaffolds import START
from harness.sidecars import Stubs, in_process

ID, OTHER = "9b2f6c1e-07d4-4a58-b3e9-51c8d0f7a246", "e41a7d93-5c20-4f6b-8a17-c9032be6d5f8"
ASK = [{"role": "user", "content": "Fix it."}]
TOOLS = [{"type": "function", "function": {"name": "bash"}}]
CAT = [
    {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "bash", "arguments": '{"command": "cat a.py"}'}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": SOURCE},
]


@pytest.fixture
def app(folder, monkeypatch):
    monkeypatch.setenv("AGSPEC_SOCKET", str(Stubs(folder).socket))
    with recording_app.serving() as running:
        yield running


def chat(app, messages, headers=None, **more):
    """Returns the secret that the request got."""
    app.client.post("chat/completions", json={"messages": messages, **more}, headers=headers)
    return app.tags.get("agspec_secret")


def test_a_first_call_without_a_session_does_not_count_as_untagged(app, sidecar):
    assert chat(app, ASK) is None
    engine_id = sidecar.engine.RegisterEngine(pb.RegisterEngineRequest()).engine_id
    for tags in (Tags.of(app.tags), Tags()):
        sidecar.engine.StartRequest(pb.StartRequestRequest(engine_id=engine_id, **tags._asdict()))
    assert (sidecar.status().requests, sidecar.status().untagged_requests) == (2, 1)


def forms_of(sidecar, secret):
    return {tuple(each.forms) for each in sidecar.status().recent_sessions if each.session_id == session_id(secret)}


@pytest.mark.parametrize(
    ("headers", "body", "role"),
    [
        ({"x-session-id": ID}, {}, "main"),
        ({"x-session-id": OTHER, "x-parent-session-id": ID}, {}, "sub-agent"),
        ({"x-claude-code-session-id": ID, "x-claude-code-agent-id": "7"}, {}, "sub-agent"),
        ({}, {"metadata": {"user_id": json.dumps({"device_id": "d", "session_id": ID})}}, "main"),
        ({}, {"metadata": {"user_id": f"user_1_account__session_{ID}"}}, "main"),
        ({"session_id": ID}, {}, "main"),
        ({"session-id": ID, "x-openai-subagent": "review"}, {"prompt_cache_key": OTHER}, "sub-agent"),
        ({"x-litellm-session-id": ID}, {}, "main"),
        ({"x-litellm-session-id": ID}, {"prompt_cache_key": OTHER}, "main"),
        ({"x-litellm-session-id": ID}, {"vllm_xargs": {"agspec_conversation": OTHER}}, "sub-agent"),
        ({"x-agspec-role": "planner"}, {"session_id": ID}, "planner"),
        ({}, {"vllm_xargs": {"session_id": ID}}, "main"),
    ],
)
def test_each_clients_id_names_its_session(headers, body, role):
    assert identify(headers, body) == identify({"x-session-id": ID}, {})._replace(role=role)


@pytest.mark.parametrize("body", [{"prompt_cache_key": ID}, {"metadata": {"user_id": ID}}, {"user": ID}])
def test_a_field_that_many_runs_may_share_names_no_session(body):
    assert identify({"x-session-affinity": ID, "openai-project": f"agspec-{ID}"}, body).secret == ""


@pytest.mark.parametrize("name", ["1", "default", "django__django-11099"])
def test_a_typed_id_names_a_session_only_for_one_team(name):
    for headers, body in [({"x-session-id": name}, {}), ({"session_id": name}, {}), ({}, {"session_id": name})]:
        assert [bool(identify(headers, body, Rule(one_team)).secret) for one_team in (False, True)] == [False, True]


def test_an_id_counts_only_with_its_api_key():
    keys = [{}, {"authorization": "Bearer a"}, {"authorization": "Bearer b"}, {"x-api-key": "c"}]
    assert len({identify({"x-session-id": ID} | key, {}).secret for key in keys}) == len(keys)


def test_an_adapters_tags_win_and_its_public_id_does_not_open_its_session():
    secret = "s" * 32
    for headers, body in [
        ({}, {"vllm_xargs": {"agspec_secret": secret}}),
        ({"x-agspec-secret": secret}, {}),
    ]:
        assert identify(headers | {"x-session-id": session_id(secret)}, body).secret == secret
    assert identify({"x-session-id": session_id(secret)}, {}).secret != secret


def test_tool_results_are_sent_once_and_again_after_a_restart(app, folder, tokenizer):
    for _ in range(2):
        with in_process(folder, tokenizer) as sidecar:

            def has_file(sidecar=sidecar):
                chat(app, ASK + CAT, {"X-Session-ID": ID}, tools=TOOLS)
                return sidecar.status().indexed_tokens > 40

            eventually(has_file)
            secret = chat(app, ASK + CAT + [CAT[0], CAT[1] | {"content": "more"}], {"X-Session-ID": ID}, tools=TOOLS)
            eventually(lambda sidecar=sidecar: sidecar.status().recent_sessions[0].events == 2)
            draft = sidecar.draft(secret, START)
            assert draft.corpus == pb.CORPUS_WORKSPACE


@pytest.mark.parametrize(
    ("variables", "forms"),
    [
        ({}, (Form.RAW,)),
        ({"AGSPEC_TOOL_CALL_FORMAT": "json"}, (Form.RAW, Form.ESCAPED)),
        ({"AGSPEC_EDIT_FORMAT": "diff"}, (Form.RAW, Form.SPACE, Form.MINUS)),
    ],
)
def test_the_settings_choose_a_files_forms(sidecar, monkeypatch, variables, forms):
    for name, value in (variables | {"AGSPEC_SOCKET": str(sidecar.socket)}).items():
        monkeypatch.setenv(name, value)
    with recording_app.serving() as app:
        secret = chat(app, ASK, {"X-Session-ID": ID}, tools=TOOLS)
        assert eventually(lambda: forms_of(sidecar, secret)) == {forms}


@pytest.mark.parametrize("gutter", ["{}: ", "{:6}\t"])
def test_a_file_in_the_first_prompt_is_indexed_without_an_id(app, sidecar, gutter):
    lines = "".join(gutter.format(number) + line for number, line in enumerate((2 * SOURCE).splitlines(True), 1))
    secret = chat(app, [{"role": "user", "content": f"Fix it.\n```python\n{lines}```"}], tools=TOOLS)
    eventually(lambda: sidecar.status().indexed_tokens and sidecar.draft(secret, START).corpus == pb.CORPUS_WORKSPACE)


def test_a_prediction_without_an_id_is_drafted_from_and_leaves_no_session(app, sidecar):
    app.release.clear()
    body = {"messages": ASK, "stream": True, "prediction": {"content": [{"type": "text", "text": SOURCE}]}}
    with app.client.stream("POST", "chat/completions", json=body) as response:
        eventually(lambda: sidecar.status().indexed_tokens)
        assert sidecar.draft(app.tags["agspec_secret"], START).text.startswith(" ValueError")
        app.release.set()
        response.read()
    eventually(lambda: sidecar.status().sessions == 0)


def test_the_results_of_requests_that_come_at_once_are_all_indexed(app, sidecar):
    def ask(number):
        result = CAT[1] | {"content": f"Only sub-agent {number} has read this line."}
        chat(app, [*ASK, CAT[0], result], {"X-Session-ID": ID}, tools=TOOLS)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(16)))
    eventually(lambda: [each.events for each in sidecar.status().recent_sessions] == [16])


def test_a_stream_is_not_held_back(app):
    app.release.clear()
    with app.client.stream(
        "POST", "chat/completions", json={"messages": ASK, "metadata": {"say": "Hello"}, "stream": True}
    ) as response:
        lines = response.iter_lines()
        assert '"He"' in next(lines)
        app.release.set()
        assert [line for line in lines if line] == [
            'data: {"choices": [{"delta": {"content": "llo"}}]}',
            "data: [DONE]",
        ]


def test_the_clients_own_bytes_and_arguments_are_kept(app):
    raw = '{"vllm_xargs": {"mine": 1},\n "prompt": "ü", "seed": 1e400}\n'.encode()
    app.client.post("completions", content=iter([raw[:9], raw[9:]]), headers={"X-Session-ID": ID, "X-AgSpec-Off": "1"})
    assert app.bodies[-1].startswith(raw.rstrip()[:-1])
    assert app.tags == {"mine": 1, "agspec_off": "1"}


@pytest.mark.parametrize(
    "raw", [b"", b"{", b"[1]", b"{}", b"\xff", b'{"messages": [3]}', b'{"prompt": "a", "vllm_xargs": 3}', b"[" * 9999]
)
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/inference/v1/generate"])
def test_a_request_that_cannot_be_read_passes_unchanged_and_is_no_failure_of_ours(app, monkeypatch, route, raw):
    reasons = []
    monkeypatch.setattr(PluginFailures, "add", lambda self, reason, detail: reasons.append(reason))
    app.client.post(app.client.base_url.join(route), content=raw, headers={"X-Session-ID": ID})
    assert (app.bodies, reasons) == ([raw], [])


def test_a_request_without_the_api_key_gets_nothing_indexed(app, sidecar):
    headers = {"X-Session-ID": ID, "Authorization": "Bearer wrong"}
    assert app.client.post("chat/completions", json={"messages": ASK + CAT}, headers=headers).status_code == 401
    chat(app, ASK, {"X-Session-ID": OTHER})
    assert eventually(lambda: sidecar.status().sessions) == 1
    assert sidecar.status().indexed_tokens == 0


@pytest.mark.parametrize("route", ["/invocations", "/inference/v1/generate", "/v1/chat/completions"])
@pytest.mark.parametrize("authorization", [None, "Bearer other", "Basic key", "Bearer key"])
def test_where_the_server_lets_a_request_without_the_key_through_it_is_off(folder, monkeypatch, route, authorization):
    monkeypatch.setenv("AGSPEC_SOCKET", str(Stubs(folder).socket))
    body = {"messages": ASK + CAT, "sampling_params": {}} if "generate" in route else {"messages": ASK + CAT}
    headers = {"X-Session-ID": ID} | ({"Authorization": authorization} if authorization else {})
    with recording_app.serving(api_key=["key"]) as app:
        app.client.post(app.client.base_url.join(route), json=body, headers=headers)
    assert set(app.tags) == ({"agspec_secret", "agspec_role"} if authorization == "Bearer key" else {"agspec_off"})


def test_a_result_that_is_too_large_is_counted(app, sidecar, monkeypatch):
    reasons = []
    monkeypatch.setattr(PluginFailures, "add", lambda self, reason, detail: reasons.append(reason))
    chat(app, [*ASK, CAT[0], CAT[1] | {"content": "x" * (MAX_EVENT_CHARS + 1)}], {"X-Session-ID": ID})
    assert eventually(lambda: reasons) == ["tool result too large"]


def test_installed_twice_it_acts_once(folder, monkeypatch):
    monkeypatch.setenv("AGSPEC_SOCKET", str(Stubs(folder).socket))
    with recording_app.serving(installed=2) as app:
        chat(app, ASK, {"X-Session-ID": ID})
    assert app.bodies[0].count(b"vllm_xargs") == 1


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (
            "../inference/v1/generate",
            {"token_ids": [1, 2], "sampling_params": {"max_tokens": 8, "extra_args": {"a": 1}}},
        ),
        ("../invocations", {"messages": ASK}),
        ("chat/completions/batch", {"messages": [ASK, ASK + CAT]}),
        ("chat/completions", {"messages": ASK, "n": 4}),
        ("completions", {"prompt": [[1, 2], [3]]}),
    ],
)
def test_every_endpoint_gets_the_session_of_its_id(app, route, body):
    app.client.post(app.client.base_url.join(route), json=body, headers={"X-Session-ID": ID})
    assert app.tags["agspec_secret"] == identify({"x-session-id": ID}, {}).secret
    received = json.loads(app.bodies[-1])
    received.pop("vllm_xargs", None)
    for tag in ("agspec_secret", "agspec_role"):
        received.get("sampling_params", {}).get("extra_args", {}).pop(tag, None)
    assert received == body


def test_requests_that_arrive_together_each_get_their_results_indexed(app, sidecar):
    for number in range(8):
        chat(app, [*ASK, CAT[0], CAT[1] | {"content": f"{SOURCE}{number}"}], {"X-Session-ID": ID})
    eventually(lambda: [each.events for each in sidecar.status().recent_sessions] == [8])
