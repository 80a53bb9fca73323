"""The speculative decoding methods that a benchmark can compare, and how vLLM is started for each."""

import json
import re
import shlex
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

METHODS = ("plain", "ngram", "suffix", "suffix-best", "drafter", "agspec", "agspec+drafter", "paper")
SUFFIX_SETTINGS = ("suffix", "suffix-4", "suffix-16", "suffix-15-adaptive", "suffix-31-adaptive", "suffix-63-adaptive")
"""`suffix-best` is the fastest of these. A number is `num_speculative_tokens`, and `adaptive` is the verification."""
POLICIES = {"agspec": "adaptive", "agspec+drafter": "adaptive", "paper": "paper"}
"""Only these methods use the sidecar. Its policy is `adaptive`, which learns, or `paper`, the published method."""

_DRAFTER_ARGUMENTS = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
_DRAFTER_FLAG = re.compile(r"(--speculative[-_]config|-sc|--spec[-_](method|model|tokens))(\.|=|$)")


@dataclass(frozen=True)
class Model:
    name: str
    flags: Sequence[str] = ()
    """These are the user's flags for `vllm serve`, as typed."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """These are the engine arguments that vLLM parses from `flags`."""
    gpu: str = ""
    forced: bool = True
    """A forced model is made to write the logged replies, since random weights write nonsense."""
    crowded: bool = False
    """A crowded model has several engines on the device at once."""

    @property
    def has_drafter(self) -> bool:
        return any(self.arguments.get(name) for name in _DRAFTER_ARGUMENTS)

    def engine_arguments(self, method: str) -> dict[str, Any]:
        """Returns vLLM's engine arguments for the method, without those that AgSpec adds."""
        if method.endswith("drafter"):
            return dict(self.arguments)
        others = {name: value for name, value in self.arguments.items() if name not in _DRAFTER_ARGUMENTS}
        return others | {"speculative_config": _speculation(method)}

    def command(self, method: str, agspec_flags: Sequence[str] = ()) -> str:
        """Returns the shell command that serves the model with the method."""
        flags = list(self.flags) if method.endswith("drafter") else self._flags_without_drafter()
        if speculation := _speculation(method):
            flags += ["--speculative-config", json.dumps(speculation)]
        if method in POLICIES:
            flags += agspec_flags
        if method == "paper":
            flags += ["--agspec-policy", "paper"]
        return shlex.join(["agspec" if method in POLICIES else "vllm", "serve", self.name, *flags])

    def _flags_without_drafter(self) -> list[str]:
        kept = []
        rest = deque(self.flags)
        while rest:
            flag = rest.popleft()
            if not _DRAFTER_FLAG.match(flag):
                kept.append(flag)
            elif "=" not in flag and rest:
                rest.popleft()
        return kept


def _speculation(method: str) -> dict[str, Any] | None:
    name, *options = method.split("-")
    if name not in ("ngram", "suffix"):
        return None
    speculation: dict[str, Any] = {"method": name}
    if name == "ngram":
        speculation["num_speculative_tokens"] = 5
    if options:
        width = int(options[0])
        speculation |= {"num_speculative_tokens": width, "suffix_decoding_max_tree_depth": max(24, width)}
    if "adaptive" in options:
        speculation["enable_adaptive_verification"] = True
    return speculation
