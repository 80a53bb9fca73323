"""The recipes of docs/team.md: two replicas behind vLLM's router, and LiteLLM's proxy in front of that."""

import contextlib
import secrets
import subprocess

import httpx
import pytest

from agspec_adapters import Session
from harness import BIN, SOURCE, free_port, recording_app, routers
from harness.scaffolds import environment_of

pytestmark = pytest.mark.scaffolds

SERVER_KEY, PROXY_KEY = "the-key-of-the-replicas", "sk-the-key-of-the-proxy"
CALLS = 3


def start_proxy(stack, folder, behind):
    (folder / "config.yaml").write_text(
        routers.code_blocks("team.md", "LiteLLM's proxy")["yaml"].replace("http://router:8000", behind)
    )
    port = free_port()
    flags = f"--config {folder}/config.yaml --host 127.0.0.1 --port {port} --telemetry False".split()
    command = [environment_of("gateway") / "bin/litellm", *flags]
    keys = {"VLLM_API_KEY": SERVER_KEY, "LITELLM_MASTER_KEY": PROXY_KEY}
    return routers.start(stack, command, f"http://127.0.0.1:{port}", PROXY_KEY, **keys), PROXY_KEY


@pytest.mark.parametrize("has_proxy", [False, True])
def test_a_sessions_requests_and_files_meet_on_one_replica_and_so_does_a_group(folder, tokenizer, has_proxy):
    with contextlib.ExitStack() as stack:
        serve = (recording_app.replica(folder / name, tokenizer, api_key=[SERVER_KEY]) for name in "ab")
        replicas = list(map(stack.enter_context, serve))
        url, key = routers.start_router(stack, [each.url for each in replicas], SERVER_KEY), SERVER_KEY
        if has_proxy:
            url, key = start_proxy(stack, folder, url)
        nobody, group = folder / "nobody.sock", secrets.token_hex(16)
        sessions = [
            stack.enter_context(Session(nobody, url=url, api_key=key, group=each)) for each in [""] * 24 + [group] * 8
        ]
        for session in sessions:
            tagged = session.tag({"extra_headers": {"Authorization": f"Bearer {key}"}})
            for call in range(CALLS):
                session.open_file(f"{call}.py", SOURCE)
                body = {"model": "MODEL", "messages": [{"role": "user", "content": "Go."}]} | tagged["extra_body"]
                httpx.post(f"{url}/v1/chat/completions", json=body, headers=tagged["extra_headers"]).raise_for_status()
            assert session.wait_indexed(10)

        held = [
            {each.session_id: (each.requests, each.events) for each in replica.sidecar.status().recent_sessions}
            for replica in replicas
        ]
        assert all(held) and not held[0].keys() & held[1].keys()
        assert held[0] | held[1] == {session.id: (CALLS, CALLS) for session in sessions}
        assert len({session.id in held[0] for session in sessions[24:]}) == 1
        doctor = [BIN / "agspec", "doctor", "--socket", nobody, "--url", url, "--api-key", key]
        said = subprocess.check_output(doctor, text=True)
        print(said)
        assert "an opt-out in `prompt_cache_key` arrives on /v1/chat/completions" in said
        assert not has_proxy or httpx.post(f"{url}/v1/agspec/GetStatus", json={}).is_error


def test_an_opt_out_in_the_body_survives_vllms_router_and_doctor_says_where_the_header_does_not(folder, tokenizer):
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(recording_app.replica(folder / name, tokenizer)) for name in "ab"]
        url = routers.start_router(stack, [each.url for each in replicas], SERVER_KEY)
        said = subprocess.check_output([BIN / "agspec", "doctor", "--socket", "nobody", "--url", url], text=True)
        chat = [{"role": "user", "content": "Go."}]
        bodies = {"chat/completions/batch": {"messages": [chat]}, "responses": {"input": chat}}
        bodies |= {route: {"messages": chat} for route in ("chat/completions", "messages")}
        for route, body in bodies.items():
            for way in ({"prompt_cache_key": "agspec-off"}, {"vllm_xargs": {"agspec_off": 1}}):
                for replica in replicas:
                    replica.bodies.clear()
                httpx.post(f"{url}/v1/{route}", json=body | way | {"model": "m"}).raise_for_status()
                assert [list(each.tags) for each in replicas if each.bodies] == [["agspec_off"]], (route, way)
    for route in ("responses", "messages"):
        assert f"on /v1/{route}, the header X-AgSpec-Off is lost" in said
