"""Builds the summary that `agspec replay` prints first: what AgSpec would gain, and with which command."""

import shlex
from dataclasses import dataclass

from agspec_core.offline.replay import peer
from agspec_core.offline.replay.lab import Lab
from agspec_core.offline.replay.labels import DEFAULT_POLICY
from agspec_core.policies.cost import LIGHT, LOADED, Cost

PASSES = 5
"""The progress bar allows for this many replays of the logs for one answer."""
_WORTH_SHARING = 1.03  # --share is suggested only if it multiplies the speed at light load by at least this.


@dataclass(frozen=True)
class ByLoad:
    light: float
    heavy: float

    def over(self, other: "ByLoad") -> "ByLoad":
        return ByLoad(self.light / other.light, self.heavy / other.heavy)

    def __str__(self) -> str:
        return f"{self.light:.2f}x / {self.heavy:.2f}x"


@dataclass(frozen=True)
class Answer:
    """The speed-ups are over plain vLLM."""

    default: ByLoad
    shared: ByLoad
    rival: ByLoad
    """The rival is vLLM's suffix drafter, or its ngram drafter if the suffix drafter's package is missing."""
    model: str
    history_sessions: int
    """This many other sessions were not replayed, but gave their replies to draft from."""

    @classmethod
    def of(cls, lab: Lab, share_bytes: int, width: int, model: str) -> "Answer":
        """Replays the lab's logs with drafts of up to `width` tokens. `peer` is vLLM's suffix drafter."""
        costs = LIGHT.within(width), LOADED.within(width)
        if peer.is_installed():
            # Each cost has a longest draft, which limits the suffix drafter too.
            lab.replay_peer([setting.capped_for(cost) for cost in costs for setting in peer.CANDIDATES])

        def speedups(lab: Lab, policy: str) -> ByLoad:
            return ByLoad(*(_speedup(lab, policy, cost) for cost in costs))

        return cls(
            speedups(lab.sharing(0), DEFAULT_POLICY),
            speedups(lab.sharing(share_bytes), DEFAULT_POLICY),
            speedups(lab, "suffix-decoding-tuned" if peer.is_installed() else "pld"),  # "pld" is the ngram drafter.
            model,
            len(lab.history),
        )

    @property
    def rival_name(self) -> str:
        return "suffix drafter" if peer.is_installed() else "ngram drafter"

    def verdict(self) -> str:
        default = self.default.over(self.rival).light
        shared = self.shared.over(self.rival).light
        with_share = f" ({shared:.2f}x with --share)" if self._is_sharing_worth_it else ""
        return (
            f"At light load AgSpec would decode these logs {self.default.light:.2f}x as fast as plain vLLM, "
            f"and {default:.2f}x as fast as its {self.rival_name}{with_share}."
        )

    def advice(self) -> list[str]:
        command = f"agspec serve {shlex.quote(self.model or 'MODEL')}"
        commands = [f"Run: {command}"]
        if self.default.light < self.rival.light:
            commands = [f"Without --share, vLLM's own {self.rival_name} is the faster choice."]
        if self._is_sharing_worth_it and self.shared.light >= self.rival.light:
            commands.append(f"If all who use the server may see each other's replies, run: {command} --share")
        return commands

    def table(self) -> list[list[str]]:
        """Returns the rows of the table of speed-ups, with the headings first."""
        rows = {"AgSpec": self.default, "AgSpec --share": self.shared}
        return [
            ["light / heavy load", "over plain vLLM", f"over its {self.rival_name}"],
            *([name, str(speedup), str(speedup.over(self.rival))] for name, speedup in rows.items()),
        ]

    def notes(self) -> list[str]:
        sides = "AgSpec drafted from each session's own text, and with --share from earlier sessions' replies too"
        if peer.is_installed():
            sides += ", as the suffix drafter always does; that one had the best of six settings."
        else:
            sides += f". The ngram drafter had only its own request, and {peer.INSTALL_HINT}."
        if self.history_sessions:
            takers = "Both" if peer.is_installed() else "AgSpec"
            sides += f" {takers} also had the replies of {self.history_sessions} sessions of history."
        return [sides, "These figures are modelled, not timed. Light load is 1 request at a time, and heavy about 32."]

    @property
    def _is_sharing_worth_it(self) -> bool:
        return self.shared.over(self.default).light >= _WORTH_SHARING


def _speedup(lab: Lab, policy: str, cost: Cost) -> float:
    return lab.run(policy, cost).totals().speedup(cost)
