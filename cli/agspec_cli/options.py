"""Turns settings into a command's flags."""

import functools
import inspect
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import typer

from agspec_proto.settings import Settings, values
from agspec_proto.settings.sources import Setting, SettingError, variable

Command = Callable[..., None]

SIDECAR_ADDRESS = ("config", "socket", "engine-socket")
_SERVE_PREFIX = "--agspec-"


def with_settings(*names: str, **defaults: str) -> Callable[[Command], Command]:
    """Gives a command a flag for each named setting, and passes it their values as `settings`.

    Only a command that names `config` reads the configuration file. The keys of `defaults` name further settings, and
    its values are what `--help` shows as their defaults.
    """
    chosen = {name.replace("-", "_"): Settings.named(name) for name in (*names, *defaults)}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            flags = {setting.name: as_text(arguments.pop(key)) for key, setting in chosen.items()}
            settings = Settings(flags, use_file="config" in chosen)
            try:
                for setting in chosen.values():
                    setting.read(settings)
            except SettingError as error:
                raise typer.BadParameter(str(error)) from error
            command(settings=settings, **arguments)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "settings"]
        flags = [_flag(key, setting, defaults.get(key)) for key, setting in chosen.items()]
        vars(run)["__signature__"] = inspect.Signature([*own, *flags])
        return run

    return decorate


def shown_default(setting: Setting[Any]) -> str:
    if setting.shown_default or not setting.default:
        return setting.shown_default
    if setting.kind is values.SIZE:
        return f"{setting.default >> 30}GiB" if setting.default >> 30 else f"{setting.default >> 20}MiB"
    return f"{setting.default:g}" if isinstance(setting.default, float) else str(setting.default)


def take_serve_flags(arguments: Sequence[str]) -> tuple[dict[str, str | None], list[str]]:
    """Returns the settings given as `--agspec-NAME VALUE`, and the other arguments.

    The prefix is needed because vLLM has flags with the same names as some settings.
    """
    others = []
    rest = deque(arguments)
    given: dict[str, list[str]] = {}
    while rest:
        argument = rest.popleft()
        if not argument.startswith(_SERVE_PREFIX):
            others.append(argument)
            continue
        name, has_value, value = argument.removeprefix(_SERVE_PREFIX).partition("=")
        setting = Settings.named(name.removeprefix("no-"))
        if name.startswith("no-"):
            if has_value or setting.kind is not values.SWITCH:
                raise SettingError(f"{argument}: `no-` is for a setting that is on or off, and takes no value")
            value = "0"
        elif not has_value and setting.kind is values.SWITCH and not (rest and rest[0].lower() in values.SWITCH_WORDS):
            value = "1"
        elif not has_value and rest:
            value = rest.popleft()
        if not value or value.startswith("--"):
            raise SettingError(f"{_SERVE_PREFIX}{name} needs a value")
        given[setting.name] = [*given.get(setting.name, ()), value] if setting.kind is values.PATHS else [value]
    return {name: as_text(texts) for name, texts in given.items()}, others


def _flag(key: str, setting: Setting[Any], default: str | None) -> inspect.Parameter:
    is_switch = setting.kind is values.SWITCH
    option = typer.Option(
        None,
        f"--{setting.name}/--no-{setting.name}" if is_switch else f"--{setting.name}",
        help=f"{setting.meaning} Or set {variable(setting.name)}.",
        metavar=None if is_switch else setting.kind.name,
        show_default=(shown_default(setting) if default is None else default) or False,
    )
    kind: Any = str
    if is_switch:
        kind = bool
    elif setting.kind is values.PATHS:
        kind = list[str]
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)


def as_text(value: str | bool | list[str] | None) -> str | None:
    """Returns a flag's value as an environment variable would spell it, or None if the flag was not given."""
    if isinstance(value, bool):
        return "1" if value else "0"
    return os.pathsep.join(value) if isinstance(value, list) else value or None
