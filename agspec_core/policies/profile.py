"""A profile holds caps on draft length, measured on logs, for each model and each role (an agent such as `main`)."""

from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from agspec_core import _native
from agspec_core.policies.cost import Cost, parse_cost
from agspec_core.policies.roles import from_version_1
from agspec_proto.files.json_data import SchemaError, field
from agspec_proto.files.storage import read_document, write_document
from agspec_proto.files.text import FileError

VERSION = 2
ALL = "*"
"""In place of a model or a role, this name stands for all of them together."""


@dataclass(frozen=True)
class Curve:
    cap: int
    steps: int
    survival: tuple[float, ...]
    """Entry k - 1 is the fraction of steps in which at least k drafted tokens agreed with the log."""

    @classmethod
    def of(cls, lengths: Counter[int], max_len: int, break_even: float) -> "Curve":
        steps = lengths.total()
        survival = [
            sum(n for length, n in lengths.items() if length >= k) / max(steps, 1) for k in range(1, max_len + 1)
        ]
        cap = max(1, sum(1 for fraction in survival if fraction >= break_even))
        return cls(cap, steps, tuple(round(fraction, 4) for fraction in survival))


@dataclass(frozen=True)
class Profile:
    cost: Cost
    break_even: float
    """A cap is the last position that is right in at least this fraction of steps, and is at least 1."""
    curves: dict[str, dict[str, Curve]]
    """The curves are keyed by model and then by role. Both levels have an entry for ALL."""
    tokenizer_fingerprint: str = ""
    """The fingerprint is empty if the tokenizer is unknown."""

    def curves_for(self, model: str) -> dict[str, Curve]:
        """Returns a model's curves, ignoring the providers and folders that logs and engines put before its name."""
        names = {_bare(name): name for name in self.curves}
        return self.curves.get(model) or self.curves[names.get(_bare(model), ALL)]

    def apply(self, policy: _native.Policy, model: str) -> None:
        caps = {role: curve.cap for role, curve in self.curves_for(model).items()}
        policy.set_caps(caps.pop(ALL), caps)

    def write(self, path: Path) -> None:
        models = {model: {role: asdict(curve) for role, curve in roles.items()} for model, roles in self.curves.items()}
        head = {"cost": self.cost.name, "break_even": self.break_even}
        body = head | {"tokenizer_fingerprint": self.tokenizer_fingerprint, "models": models}
        write_document(path, "profile", VERSION, body)

    @classmethod
    def read(cls, path: Path) -> "Profile":
        document = read_document(path, "profile", VERSION)
        try:
            models = field(document, "models", dict)
            curves = {model: _curves(field(models, model, dict)) for model in [ALL, *models]}
            if document["version"] == 1:
                curves = {model: _upgraded(roles) for model, roles in curves.items()}
            break_even = field(document, "break_even", float)
            if not 0 < break_even < 1:
                raise SchemaError("'break_even' must lie between 0 and 1")
            cost = parse_cost(str(document.get("cost")))
            return cls(cost, break_even, curves, field(document, "tokenizer_fingerprint", str, ""))
        except ValueError as error:
            raise FileError(path, error) from error


def _curves(roles: dict[str, Any]) -> dict[str, Curve]:
    curves = {}
    for role in [ALL, *roles]:
        entry = field(roles, role, dict)
        cap = field(entry, "cap", int)
        if not 1 <= cap <= _native.MAX_MATCH:
            raise SchemaError(f"the cap of role {role!r} must be from 1 to {_native.MAX_MATCH}, not {cap}")
        curves[role] = Curve(cap, field(entry, "steps", int, 0), tuple(field(entry, "survival", list, [])))
    return curves


def _upgraded(curves: dict[str, Curve]) -> dict[str, Curve]:
    """Returns a version 1 file's curves under current role names. If two merge, the one with more steps counts."""
    return {from_version_1(role): curve for role, curve in sorted(curves.items(), key=lambda each: each[1].steps)}


def _bare(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2].lower()
