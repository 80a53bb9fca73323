"""Conversations without an id, through the real middleware and sidecar."""

import pytest

from harness import recording_app

ASK = [{"role": "user", "content": "Fix it."}]


@pytest.fixture
def app(sidecar, monkeypatch):
    monkeypatch.setenv("AGSPEC_SOCKET", str(sidecar.socket))
    with recording_app.serving() as running:
        yield running


def turn(text):
    return [{"role": "assistant", "content": "Done."}, {"role": "user", "content": text}]


def post(app, body, route="chat/completions", headers=None):
    """Returns the secret that the request got."""
    app.client.post(app.client.base_url.join(route), json=body, headers=headers)
    return app.tags.get("agspec_secret")


@pytest.mark.parametrize("stream", [False, True])
def test_rollouts_keep_a_session_each_across_api_server_processes(app, stream):
    histories, secrets = {"a": ASK, "b": ASK}, {"a": set(), "b": set()}
    with recording_app.serving() as other:
        for server, names in zip([app, other] * 2, ["ab", "ba"] * 2, strict=True):
            for name in names:
                histories[name] = histories[name] + turn(name)
                secrets[name].add(post(server, {"messages": histories[name], "stream": stream}))
    assert len(secrets["a"]) == len(secrets["b"]) == 1
    assert secrets["a"] != secrets["b"]


def test_a_copy_of_a_chat_does_not_follow_its_original(app):
    copied = ASK + turn("Shared.")
    secret = post(app, {"messages": copied})
    assert post(app, {"messages": copied + turn("Private.")}) == secret
    assert post(app, {"messages": copied + turn("Mine.")}) != secret
    assert post(app, {"messages": copied + turn("Private.") + turn("More.")}) == secret


def test_a_session_is_not_continued_while_a_request_runs_in_it(app):
    body = {"messages": ASK + turn("One.")}
    app.release.clear()
    with app.client.stream("POST", "chat/completions", json=body | {"stream": True}) as running:
        secret = app.tags["agspec_secret"]
        assert post(app, {"messages": body["messages"] + turn("Two.")}) != secret
        app.release.set()
        running.read()
    assert post(app, {"messages": body["messages"] + turn("Three.")}) == secret


def test_a_background_response_runs_on_so_its_session_is_not_continued(app):
    secret = post(app, {"input": ASK + turn("One."), "background": True}, "responses")
    assert post(app, {"input": ASK + turn("One.") + turn("Two.")}, "responses") != secret


def respond(app, text, previous=None, **more):
    """Returns the secret that the request got, and the response's id."""
    body = {"input": ASK + turn(text), "previous_response_id": previous} | more
    response = app.client.post("responses", json=body)
    return app.tags["agspec_secret"], response.json()["id"]


def test_a_responses_id_stands_for_its_inputs_and_for_nothing_later(app):
    secret, first = respond(app, "One.")
    continued, second = respond(app, "Two.", first)
    assert continued == secret
    assert respond(app, "A fork.", first)[0] != secret
    assert post(app, {"messages": ASK + turn("A chat."), "previous_response_id": second}) != secret
    assert respond(app, "Three.", second)[0] == secret


def test_a_response_id_that_the_client_chose_stands_for_nothing(app):
    secret, chosen = respond(app, "One.", request_id="resp_1")
    assert respond(app, "Two.", chosen)[0] != secret


def test_token_ids_continue_a_prompt_that_they_start_with(app):
    prompts = [[*range(50)], [*range(60)], [*range(70)], [1, *range(1, 80)]]
    route = "/inference/v1/generate"
    secrets = [post(app, {"token_ids": each, "sampling_params": {}}, route) for each in prompts]
    assert secrets[0] is secrets[3] is None
    assert secrets[1] == secrets[2] is not None
