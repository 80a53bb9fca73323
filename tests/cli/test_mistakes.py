"""Ordinary mistakes of an operator, and the message that each gets."""

import os
import shlex
from unittest import mock

import pytest
from typer.testing import CliRunner

from agspec_cli.main import app
from harness import free_port, recording_app

# For each mistake: the variables, the command, and a part of the one line that names the cause.
MISTAKES = {
    "a wrong key": ("", "doctor --url {http}/v1 --api-key other", "it refuses the API key"),
    "no key": ("", "status --url {http}/v1", "it needs an API key, and none was given"),
    "a wrong key for the agent": ("OPENAI_BASE_URL={http}/v1 OPENAI_API_KEY=other", "doctor", "refuses the API key"),
    "no /v1": ("OPENAI_BASE_URL={http} OPENAI_API_KEY=right", "doctor", "OPENAI_BASE_URL lacks /v1"),
    "/v1 for Claude Code": ("ANTHROPIC_BASE_URL={http}/v1", "doctor", "ANTHROPIC_BASE_URL must not end in /v1"),
    "https for http": ("", "doctor --url https://{host}/v1", "use http:// in place of https://"),
    "http for https": ("", "doctor --url http://{tls_host}/v1", "try https:// in place of http://"),
    "a certificate": ("", "doctor --url https://{tls_host}/v1", "its certificate is not trusted"),
    "a proxy": ("http_proxy=http://{nobody}", "doctor --url http://llm.internal/v1", "add llm.internal to NO_PROXY"),
    "a wrong port": ("", "doctor --url http://{nobody}/v1", "nothing answers there"),
    "a missing model": ("", "serve ./no-model", "there is no model at ./no-model"),
    "a used port": ("", "serve . --host 127.0.0.1 --port {port}", "is in use; stop what listens there"),
}


@pytest.fixture
def places(folder, tls):
    keys = tls[1], folder / "key.pem"
    with recording_app.serving(api_key=["right"]) as plain, recording_app.serving(tls=keys) as secure:
        host, tls_host = (each.url.split("/")[2] for each in (plain, secure))
        nobody = f"127.0.0.1:{free_port()}"
        yield {"http": f"http://{host}", "host": host, "port": host[10:], "tls_host": tls_host, "nobody": nobody}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_message_names_the_cause(mistake, places, folder, monkeypatch):
    variables, command, cause = (each.format(**places) for each in MISTAKES[mistake])
    monkeypatch.setattr("agspec_cli.serve.supervisor.installed_version", lambda: "0.36.0")
    kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    given = dict(each.split("=", 1) for each in variables.split())
    with mock.patch.dict(os.environ, kept | given, AGSPEC_SOCKET=str(folder / "nobody.sock"), clear=True):
        result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    first_problem = next(line for line in result.output.splitlines() if line.startswith(("problem", "error")))
    assert cause in first_problem
    assert result.exit_code == 1


@pytest.mark.parametrize("flags", [[], ["--share"], ["--agspec-policy", "paper"]])
def test_serve_without_a_model_shows_its_usage(flags):
    result = CliRunner().invoke(app, ["serve", *flags], catch_exceptions=False)
    assert (result.exit_code, "MODEL" in result.output) == (2, True)
