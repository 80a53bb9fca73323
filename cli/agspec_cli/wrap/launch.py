"""`agspec wrap`: sets up the environment, runs the command, and says what drafts saved it."""

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NoReturn

from agspec_adapters import scaffolds
from agspec_adapters.client import report
from agspec_adapters.scaffolds.destination import is_own
from agspec_cli.processes import python_module
from agspec_cli.wrap.command import exit_with, run, say
from agspec_proto import endpoints, tags
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import variable

_SCAFFOLDS = ("mini", "mini-extra", "mini-swe-agent", "sweagent", "aider")
_KEYS_OF_URLS = {
    "HOSTED_VLLM_API_BASE": ["HOSTED_VLLM_API_KEY"],
    "OPENAI_BASE_URL": ["OPENAI_API_KEY"],
    "OPENAI_API_BASE": ["OPENAI_API_KEY"],
    "ANTHROPIC_BASE_URL": ["ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"],
}
_HELPER_EXIT_S = 3.0


def wrap(command: list[str], settings: Settings) -> NoReturn:
    environment = settings.child_environment()
    for name in {"socket", "tls-ca"} & settings.given.keys():  # The command may change its folder.
        environment[variable(name)] = str(Path(environment[variable(name)]).absolute())
    address = settings.client_address()
    if isinstance(address, endpoints.Remote) and address.token:
        environment[variable("token")] = address.token
        environment.pop(variable("token-file"), None)
    if (program := shutil.which(command[0])) is None:
        say(f"{command[0]}: command not found, or not executable")
        exit_with(127)
    with contextlib.ExitStack() as at_end:
        try:
            _prepare(command, environment, settings, at_end)
        except Exception as error:
            say(f"could not set up ({error}); running the command without it")
        try:
            code = run(program, command, environment)
        except OSError as error:
            say(f"{command[0]}: {error.strerror}")
            code = 126
    exit_with(code)


def _prepare(command: list[str], environment: dict[str, str], settings: Settings, at_end: contextlib.ExitStack) -> None:
    folder = Path(at_end.enter_context(tempfile.TemporaryDirectory(prefix="agspec-", ignore_cleanup_errors=True)))
    counts, lease = folder / "counts", folder / f"lease-{os.getpid()}"
    counts.touch()
    at_end.callback(_say_saved, counts)
    environment[report.VARIABLE] = str(counts)
    for name in ("AGSPEC_SECRET", "AGSPEC_FOLDER_LEASE"):  # Those of a `wrap` around this one.
        environment.pop(name, None)
    helper_environment = environment | _server_variables(environment, settings)
    startup = str(Path(scaffolds.__file__).with_name("startup"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, environment.get("PYTHONPATH")]))
    if Path(command[0]).name.lower().removesuffix(".exe") in _SCAFFOLDS:
        del helper_environment[report.VARIABLE]
        return _start_helper(helper_environment, at_end)

    # Files go to their group's replica. Every client has a way to send the secret, so that tells a router where.
    route = tags.session_id(settings.group) if tags.is_secret(settings.group) else ""
    secret = ".".join(filter(None, [secrets.token_hex(16), route]))
    lease.touch()
    own = {"AGSPEC_SECRET": secret, "AGSPEC_FOLDER_LEASE": str(lease)}
    _start_helper(helper_environment | own, at_end)
    environment |= own | {"AGSPEC_ROUTE": route or tags.session_id(secret)}
    ways = _tag_sdks(environment, settings)
    say(f"session {tags.session_id(secret)} holds {Path.cwd()}. It is tagged by {', and by '.join(ways)}.")


def _server_variables(environment: dict[str, str], settings: Settings) -> dict[str, str]:
    """The model's URL and key, as the command will find them."""
    for name, keys in _KEYS_OF_URLS.items():
        url = environment.get(name, "")
        is_named = endpoints.ModelServer(url).root == endpoints.ModelServer(settings.url or url).root
        if url.startswith(("http://", "https://")) and is_named and is_own(url, settings):
            key = settings.api_key or next(filter(None, map(environment.get, keys)), "")
            return {variable("url"): url, "OPENAI_API_KEY": key}
    return {}


def _tag_sdks(environment: dict[str, str], settings: Settings) -> list[str]:
    """Returns the ways in which the command's calls get the secret."""
    secret, ways = environment["AGSPEC_SECRET"], []
    urls = {name: url for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL") if (url := environment.get(name))}
    own = {name for name, url in urls.items() if is_own(url, settings)}
    for name in sorted(urls.keys() - own):
        say(f"calls to ${name} are not tagged; if that is your server, pass its host name as --servers")
    if "OPENAI_BASE_URL" in own and "OPENAI_PROJECT_ID" not in environment:
        environment["OPENAI_PROJECT_ID"] = tags.PROJECT_PREFIX + secret
        ways.append("$OPENAI_PROJECT_ID")
    if "ANTHROPIC_BASE_URL" in own:
        yours = environment.get("ANTHROPIC_CUSTOM_HEADERS", "")
        route = "" if "x-session-id" in yours.lower() else f"X-Session-ID: {environment['AGSPEC_ROUTE']}"
        environment["ANTHROPIC_CUSTOM_HEADERS"] = "\n".join(filter(None, [yours, f"X-AgSpec-Secret: {secret}", route]))
        ways.append("$ANTHROPIC_CUSTOM_HEADERS")
    return [*ways, "$AGSPEC_SECRET, for a header X-AgSpec-Secret"]


def _start_helper(environment: dict[str, str], at_end: contextlib.ExitStack) -> None:
    """Returns once it has said whether a sidecar answers."""
    helper = subprocess.Popen(
        python_module("agspec_cli.wrap.helper"),
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )

    @at_end.callback
    def stop() -> None:
        try:
            helper.communicate(timeout=_HELPER_EXIT_S)
        except subprocess.TimeoutExpired:
            helper.kill()

    assert helper.stdout
    helper.stdout.read()


def _say_saved(counts: Path) -> None:
    with contextlib.suppress(OSError, ValueError):
        say(report.summary(counts))
