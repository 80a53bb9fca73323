"""Every setting is a flag, an AGSPEC_* variable or a key in a TOML file, and they win in that order.

The file and `agspec serve`'s flags only set variables, which is how they reach the sidecar and vLLM.
"""

import difflib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from agspec_core.records import FileError, read_text
from agspec_core.storage import check_version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
SIDECAR = [
    *("socket", "engine-socket", "tcp", "tls-cert", "tls-key", "token-file", "metrics", "state", "watch"),
    *("tokenizer", "policy", "engine", "corpus", "profile", "cost", "cap", "freeze-weights"),
    *("max-memory", "max-session-memory", "max-file-size", "max-sessions", "idle-seconds"),
]
PLUGIN = ["mode", "step-timeout-ms", "tool-call-format", "edit-format", "allow-untested-vllm"]
CLIENT = ["tls-ca", "group"]
_ALL = [*SIDECAR, *PLUGIN, *CLIENT]
_SERVE_PREFIX = "--agspec-"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", re.IGNORECASE)


class SettingError(ValueError):
    pass


def variable(name: str) -> str:
    return f"AGSPEC_{name.upper().replace('-', '_')}"


def load_file(path: Path) -> None:
    """Paths in the file are relative to the working folder, as in a flag."""
    try:
        document = tomllib.loads(read_text(path))
        check_version(path, "settings", document.pop("version", VERSION), VERSION)
        for key, value in document.items():
            _set_default(key, value)
    except (tomllib.TOMLDecodeError, SettingError) as error:
        raise FileError(path, error) from error


def take_serve_flags(arguments: Sequence[str]) -> list[str]:
    """Applies each `--agspec-NAME VALUE`, and returns the other arguments. vLLM has flags of the same names."""
    others, rest = [], iter(arguments)
    given: dict[str, list[str]] = {}
    for argument in rest:
        if not argument.startswith(_SERVE_PREFIX):
            others.append(argument)
            continue
        name, has_value, value = argument.removeprefix(_SERVE_PREFIX).partition("=")
        name = name if name == "config" else _known(name)
        if not (value := value if has_value else next(rest, "")) or value.startswith("--"):
            raise SettingError(f"{_SERVE_PREFIX}{name} needs a value")
        given.setdefault(name, []).append(value)
    for name, values in given.items():
        os.environ[variable(name)] = os.pathsep.join(values) if name == "watch" else values[-1]
    if file := os.environ.get("AGSPEC_CONFIG"):
        load_file(Path(file))
    return others


def misspelt_variables() -> list[str]:
    """A message for each. Only near misses count, since Kubernetes and users make AGSPEC_* names of their own."""
    known = [name.upper().replace("-", "_") for name in (*_ALL, "config", "secret", "token")]
    given = (name.removeprefix("AGSPEC_") for name in os.environ if name.startswith("AGSPEC_"))
    return [
        f"AGSPEC_{name} is no setting, and is ignored; did you mean AGSPEC_{close}?"
        for name in given
        if name not in known
        for close in difflib.get_close_matches(name, known, 1, cutoff=0.75)
    ]


def size(text: str | int) -> int:
    """A Typer parser for sizes such as 512MiB or 2G."""
    match = _SIZE.fullmatch(str(text).strip())
    if not match or float(match[1]) == 0:
        raise typer.BadParameter(f"a size is a number above 0 with a unit, such as 512MiB, not {text!r}")
    power = " KMGT".index((match[2] or " ").upper())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _known(key: str) -> str:
    name = key.replace("_", "-")
    if name not in _ALL:
        close = difflib.get_close_matches(name, _ALL, 1)
        raise SettingError(f"unknown setting {key!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    return name


def _set_default(key: str, value: object) -> None:
    name, text = variable(_known(key)), _as_text(key, value)
    try:
        os.environ.setdefault(name, text)
    except ValueError as error:
        raise SettingError(f"{key!r} has a character that this system's environment cannot hold") from error


def _as_text(key: str, value: object) -> str:
    if isinstance(value, list) and key == "watch" and all(isinstance(each, str) for each in value):
        return os.pathsep.join(value)
    if not isinstance(value, str | int | float):
        raise SettingError(f"{key!r} must be a string, a number, or true or false")
    return str(int(value) if isinstance(value, bool) else value)
