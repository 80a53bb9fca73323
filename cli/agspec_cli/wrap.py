"""`agspec wrap`: sets up the environment, and then becomes the command."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from agspec_adapters import scaffolds
from agspec_cli.terminal import printable
from agspec_proto import endpoints, tags
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import variable

# A shell gives the same exit codes.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127


def wrap(command: list[str], settings: Settings) -> NoReturn:
    environment = _environment(settings)
    program = shutil.which(command[0])
    if program is None:
        _fail(f"{command[0]}: command not found, or not executable", _NOT_FOUND)
    try:
        _become(program, command, environment)
    except OSError as error:
        _fail(f"{command[0]}: {error.strerror}", _NOT_EXECUTABLE)


def _environment(settings: Settings) -> dict[str, str]:
    environment = settings.child_environment()
    for name in {"socket", "tls-ca"} & settings.given.keys():  # The command may change its folder.
        environment[variable(name)] = str(Path(environment[variable(name)]).absolute())
    address = settings.client_address()
    if isinstance(address, endpoints.Remote) and address.token:
        environment[variable("token")] = address.token
        environment.pop(variable("token-file"), None)

    # The sitecustomize.py in this folder makes known agent programs send the sidecar the files that they read.
    startup = str(Path(scaffolds.__file__).with_name("startup"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, environment.get("PYTHONPATH")]))

    # The secret names this run's session, and the route is a hash that routers may see. No library reads the two
    # variables by itself, so they reach only a server that the user has set them up for.
    secret = secrets.token_hex(16)
    environment["AGSPEC_SECRET"] = secret
    environment["AGSPEC_ROUTE"] = tags.session_id(settings.group if tags.is_secret(settings.group) else secret)
    return environment


def _become(program: str, command: list[str], environment: dict[str, str]) -> NoReturn:
    if sys.platform == "win32":
        # On Windows, exec starts a new process and returns to the shell at once.
        signal.signal(signal.SIGINT, lambda *_: None)  # The console tells the command too.
        code = subprocess.call([program, *command[1:]], env=environment)
        sys.exit(code - 2**32 if code >= 2**31 else code)
    else:
        # Python ignores these two signals, and the command would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.execve(program, command, environment)


def _fail(message: str, code: int) -> NoReturn:
    print(printable(f"agspec: {message}"), file=sys.stderr)
    sys.exit(code)
