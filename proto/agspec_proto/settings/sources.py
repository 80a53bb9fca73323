"""Reads a setting's value from a flag, an AGSPEC_* variable or a key in a TOML file, which win in that order."""

import difflib
import enum
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from agspec_proto.endpoints import without_password
from agspec_proto.errors import UserError
from agspec_proto.files.storage import check_version
from agspec_proto.files.text import FileError, read_text
from agspec_proto.settings.values import PATHS, Kind

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")

FILE_VERSION = 1


class SettingError(UserError, ValueError):
    pass


class Reader(enum.Flag):
    SIDECAR = enum.auto()
    PLUGIN = enum.auto()
    CLIENT = enum.auto()


class Given(NamedTuple):
    text: str
    origin: str
    """The origin names the flag, variable or key that gave the text, for error messages."""


@dataclass
class Setting(Generic[T]):
    """A setting is parsed only when it is read, so a mistake in one of the sidecar's settings cannot stop a client."""

    kind: Kind[T]
    default: T
    readers: Reader
    meaning: str
    shown_default: str = ""
    is_key: bool = True
    """A setting that is not a key cannot stand in the TOML file."""
    name: str = field(init=False)

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.name = attribute.replace("_", "-")

    def __get__(self, sources: "Sources", owner: type) -> T:
        return self.read(sources)

    def read(self, sources: "Sources") -> T:
        if self.name not in sources.given:
            return self.default
        text, origin = sources.given[self.name]
        try:
            return self.kind.parse(text)
        except (ValueError, KeyError, OverflowError):
            raise SettingError(f"{origin} must be {self.kind.expected}, not {without_password(text)!r}") from None


class Sources:
    """A subclass declares its settings as class attributes. A file that cannot be used raises SettingError.

    `flags` has text by setting name. A flag or variable that is None or empty counts as not given.
    """

    def __init__(self, flags: Mapping[str, str | None] | None = None, *, use_file: bool = True) -> None:
        self.given: dict[str, Given] = {}
        for name, text in (flags or {}).items():
            if text:
                self.given[self.named(name).name] = Given(text, f"--{name}")
        for setting in self.declared():
            name = variable(setting.name)
            if text := os.environ.get(name):
                self.given.setdefault(setting.name, Given(text, name))
        file = self.given.pop("config", None)
        if file and use_file:
            self._read_file(Path(file.text))

    @classmethod
    def declared(cls, reader: Reader | None = None) -> list[Setting[object]]:
        settings = (each for each in vars(cls).values() if isinstance(each, Setting))
        return [each for each in settings if reader is None or reader & each.readers]

    @classmethod
    def named(cls, name: str) -> Setting[object]:
        known = {setting.name: setting for setting in cls.declared()}
        found = known.get(name.replace("_", "-"))
        if found is None:
            close = difflib.get_close_matches(name.replace("_", "-"), known, 1)
            raise SettingError(f"unknown setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        return found

    @classmethod
    def misspelt_variables(cls) -> list[str]:
        """Returns a message for each AGSPEC_* variable that is close to a setting's name.

        Only near misses count, since Kubernetes and users make AGSPEC_* names of their own.
        """
        # `agspec wrap` sets the first two for an agent: its session's secret, and the id that a router steers by.
        names = ["secret", "route", *(setting.name for setting in cls.declared())]
        known = [variable(name).removeprefix("AGSPEC_") for name in names]
        given = (name.removeprefix("AGSPEC_") for name in os.environ if name.startswith("AGSPEC_"))
        return [
            f"AGSPEC_{name} is no setting, and is ignored; did you mean AGSPEC_{close}?"
            for name in given
            if name not in known
            for close in difflib.get_close_matches(name, known, 1, cutoff=0.75)
        ]

    def check(self, reader: Reader) -> None:
        """Parses all of `reader`'s settings, so that a mistake shows at start-up and not later."""
        for setting in self.declared(reader):
            setting.read(self)

    def child_environment(self) -> dict[str, str]:
        """Returns our environment with every given setting as a variable, so that a child need not find the file."""
        inherited = {name: value for name, value in os.environ.items() if name != variable("config")}
        return inherited | {variable(name): text for name, (text, _) in self.given.items()}

    def _read_file(self, path: Path) -> None:
        """Paths in the file are relative to the working folder, as in a flag."""
        try:
            document = tomllib.loads(read_text(path))
            check_version(path, "settings", document.pop("version", FILE_VERSION), FILE_VERSION)
            if "engine" in document:  # Files from the first release call the setting `index` by this name.
                document.setdefault("index", document.pop("engine"))
            for key, value in document.items():
                setting = self.named(key)
                if text := _as_text(setting, value):
                    self.given.setdefault(setting.name, Given(text, f"{key!r} in {path}"))
        except (ValueError, RecursionError) as error:
            raise SettingError(error if isinstance(error, FileError) else f"{path}: {error}") from error


def variable(name: str) -> str:
    return f"AGSPEC_{name.upper().replace('-', '_')}"


def _as_text(setting: Setting[object], value: object) -> str:
    if not setting.is_key:
        raise SettingError(f"{setting.name!r} cannot stand in the file; set {variable(setting.name)}")
    if isinstance(value, list) and setting.kind is PATHS and all(isinstance(each, str) for each in value):
        value = os.pathsep.join(value)
    if not isinstance(value, str | int | float):
        raise SettingError(f"{setting.name!r} must be a string, a number, or true or false")
    if "\0" in str(value):
        raise SettingError(f"{setting.name!r} has a character that this system's environment cannot hold")
    if isinstance(value, bool):
        return "1" if value else "0"
    return str(value)
