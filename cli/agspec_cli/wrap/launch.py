"""`agspec wrap`: sets up the environment, then becomes the command.

So the terminal, signals and exit code are the command's own, and no fault of ours can reach it later.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import grpc
import typer

from agspec_adapters import scaffolds
from agspec_adapters.scaffolds.destination import is_own
from agspec_cli.processes import python_module
from agspec_proto import endpoints, tags
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import variable

_SCAFFOLDS = ("mini", "mini-extra", "mini-swe-agent", "sweagent", "aider")


def become(command: list[str], settings: Settings) -> None:
    environment = settings.child_environment()
    for name in {"socket", "tls-ca"} & settings.given.keys():  # The command may change its folder.
        environment[variable(name)] = str(Path(environment[variable(name)]).absolute())
    address = settings.client_address()
    if isinstance(address, endpoints.Remote) and address.token:
        environment[variable("token")] = address.token
        environment.pop(variable("token-file"), None)
    if (program := shutil.which(command[0])) is None:
        _say(f"{command[0]}: command not found, or not executable")
        raise typer.Exit(127)
    try:
        _prepare(command, environment, address, settings)
    except Exception as error:
        _say(f"could not set up ({error}); running the command without it")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and the command would inherit that.
    try:
        os.execve(program, command, environment)
    except OSError as error:
        _say(f"{command[0]}: {error.strerror}")
        raise typer.Exit(126) from None


def _prepare(
    command: list[str], environment: dict[str, str], address: Path | endpoints.Remote, settings: Settings
) -> None:
    inherited = dict(environment)
    startup = str(Path(scaffolds.__file__).with_name("startup"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, environment.get("PYTHONPATH")]))
    environment.setdefault("GRPC_VERBOSITY", "ERROR")  # Or gRPC remarks on each fork of the scaffold.
    if not _answers(address):
        _say(f"no sidecar answers at {address}; running without drafts until one does")
    if Path(command[0]).name in _SCAFFOLDS:
        return

    secret = environment["AGSPEC_SECRET"] = secrets.token_hex(16)
    ways = ["$AGSPEC_SECRET, for a header X-AgSpec-Secret"]
    urls = {name: url for name in ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL") if (url := environment.get(name))}
    own = {name for name, url in urls.items() if is_own(url, settings)}
    for name in sorted(urls.keys() - own):
        _say(f"calls to ${name} are not tagged; if that is your server, pass its host name as --servers")
    if "ANTHROPIC_BASE_URL" in own:
        headers = [environment.get("ANTHROPIC_CUSTOM_HEADERS"), f"X-AgSpec-Secret: {secret}"]
        environment["ANTHROPIC_CUSTOM_HEADERS"] = "\n".join(filter(None, headers))
        ways.append("$ANTHROPIC_CUSTOM_HEADERS")
    if "OPENAI_BASE_URL" in own and "OPENAI_PROJECT_ID" not in environment:
        environment["OPENAI_PROJECT_ID"] = tags.PROJECT_PREFIX + secret
        ways.append("$OPENAI_PROJECT_ID")
    lease, environment["AGSPEC_FOLDER_LEASE"] = tempfile.mkstemp(prefix=f"agspec-{os.getpid()}-")
    os.close(lease)
    # It forks itself away, so that the command finds no child that it did not start.
    subprocess.run(
        [
            "/bin/sh",
            "-c",
            '"$@" 3>&2 2>/dev/null &',
            "sh",
            *python_module("agspec_cli.wrap.folder_session"),
            str(os.getpid()),
        ],
        env=inherited | {name: environment[name] for name in ("AGSPEC_SECRET", "AGSPEC_FOLDER_LEASE")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    _say(f"session {tags.session_id(secret)} holds {Path.cwd()}. It is tagged by {', and by '.join(reversed(ways))}.")


def _answers(address: Path | endpoints.Remote) -> bool:
    try:
        with endpoints.connect(address) as channel:
            check: Any = channel.unary_unary("/grpc.health.v1.Health/Check")
            check(b"", timeout=1, metadata=endpoints.metadata(address))
    except (OSError, grpc.RpcError):
        return False
    return True


def _say(message: str) -> None:
    print(f"agspec: {message}", file=sys.stderr, flush=True)
