"""LiteLLM's proxy in front of the middleware. It drops headers, and gives all its users one key."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest

from agspec_cli.processes import stop
from harness import SOURCE, eventually, free_port, recording_app
from harness.scaffolds import QUIET, environment_of
from harness.sidecars import in_process

pytestmark = pytest.mark.scaffolds

KEY, PROVIDERS = "sk-the-key-of-this-test", ["hosted_vllm", "openai"]
TURNS = [{"role": role, "content": text} for role, text in [("user", "Go."), ("assistant", "cat a"), ("user", SOURCE)]]
BODIES = {
    "chat/completions": {"messages": TURNS},
    "completions": {"prompt": SOURCE},
    "responses": {"input": TURNS},
    "messages": {"messages": TURNS, "max_tokens": 20},
}
OFF = {"vllm_xargs": {"agspec_off": 1}}


@pytest.fixture(scope="module")
def gateway(tokenizer):
    """Yields a function that posts through it, and returns the tags that reached the server."""
    with contextlib.ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agspec-"))), free_port()
        sidecar = stack.enter_context(in_process(folder, tokenizer))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("AGSPEC_SOCKET", str(sidecar.socket))
        app = stack.enter_context(recording_app.serving())
        server = {"api_base": str(app.client.base_url), "api_key": "the one key"}
        models = {name: server | {"model": f"{name}/m"} for name in PROVIDERS}
        models["private"] = models["hosted_vllm"] | {"extra_body": OFF}
        config = {
            "model_list": [{"model_name": name, "litellm_params": params} for name, params in models.items()],
            "general_settings": {"master_key": KEY},
            "router_settings": {"disable_cooldowns": True, "num_retries": 0},  # The app answers in one API's form.
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        flags = f"--config {folder}/config.yaml --host 127.0.0.1 --port {port} --telemetry False".split()
        command = [environment_of("gateway") / "bin/litellm", *flags]
        stack.callback(stop, subprocess.Popen(command, env=os.environ | QUIET, stdout=subprocess.DEVNULL))
        url, headers = f"http://127.0.0.1:{port}/v1", {"Authorization": f"Bearer {KEY}"}
        client = stack.enter_context(httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60))

        def is_up():
            with contextlib.suppress(httpx.ConnectError):
                return client.get("models").is_success

        def post(route, **more):
            app.bodies.clear()
            client.post(route, json=BODIES[route] | more)
            return app.tags

        eventually(is_up, 120)
        yield post


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("model", PROVIDERS)
def test_a_user_can_opt_out_on_every_route(gateway, route, model):
    assert "agspec_off" not in gateway(route, model=model)
    for way in (OFF if route == "completions" else {"prompt_cache_key": "agspec-off"}, {"extra_body": OFF}):
        assert list(gateway(route, model=model, **way)) == ["agspec_off"]


@pytest.mark.parametrize("route", BODIES)
def test_a_model_name_can_opt_out_clients_that_cannot_add_a_field(gateway, route):
    assert list(gateway(route, model="private")) == ["agspec_off"]


def test_its_users_do_not_meet_in_a_typed_id(gateway):
    sessions = [gateway("chat/completions", model="hosted_vllm", n=2, session_id="1")["agspec_secret"] for _ in "ab"]
    assert sessions[0] != sessions[1]
