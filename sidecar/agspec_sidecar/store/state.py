"""Keeps the learned scales across restarts. The file holds role names and numbers, never text.

A role is one of an agent program's agents, such as `editor`. Its scale is the tokens drafted for each matched token.
"""

import math
from pathlib import Path
from typing import NamedTuple

import structlog

from agspec_core import _native
from agspec_core.policies.roles import from_version_1, role_name
from agspec_proto.files.json_data import SchemaError, field
from agspec_proto.files.storage import prepare, read_document, write_document
from agspec_proto.files.text import FileError

VERSION = 2

log = structlog.get_logger()


class _Saved(NamedTuple):
    scales: dict[str, float]
    fingerprint: str
    """The fingerprint is empty if the tokenizer was unknown when the scales were saved."""


class State:
    """Trouble with the file costs only what was learned, so the trouble is logged and the sidecar goes on."""

    def __init__(self, path: Path, policy: _native.Policy) -> None:
        self._path = path
        self._may_save = True
        self._policy = policy
        self._fingerprint = ""
        try:
            prepare(path)
            if path.exists():
                saved = _read(path)
                self._fingerprint = saved.fingerprint
                for role, scale in saved.scales.items():
                    policy.set_scale(role_name(role), scale)
        except (FileError, OSError) as error:
            self._leave_alone("state_not_loaded", str(error))
        self._saved = self._scales()

    def use_tokenizer(self, fingerprint: str) -> None:
        """Another tokenizer's scales are a fair start, but what is learned now must not replace them."""
        if self._fingerprint not in ("", fingerprint):
            self._leave_alone("state_not_kept", f"{self._path} was learned with another tokenizer")
        self._fingerprint = fingerprint

    def save(self) -> None:
        scales = self._scales()
        if not self._may_save or scales == self._saved:
            return
        try:
            write_document(self._path, "state", VERSION, {"tokenizer_fingerprint": self._fingerprint, "scales": scales})
            self._saved = scales
        except FileError as error:
            log.error("state_not_saved", reason=str(error))

    def _leave_alone(self, event: str, reason: str) -> None:
        log.error(event, reason=reason, advice="it stays as it is; move it away to save state again")
        self._may_save = False

    def _scales(self) -> dict[str, float]:
        return {name: role.scale for name, role in self._policy.roles().items()}


def _read(path: Path) -> _Saved:
    document = read_document(path, "state", VERSION)
    try:
        scales = field(document, "scales", dict)
        fingerprint = field(document, "tokenizer_fingerprint", str, "")
    except SchemaError as error:
        raise FileError(path, error) from error
    for role, scale in scales.items():
        if not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise FileError(path, f"the scale of role {role!r} must be a number above 0")
    if document["version"] == 1:
        scales = {from_version_1(role): scale for role, scale in scales.items()}
    return _Saved(scales, fingerprint)
