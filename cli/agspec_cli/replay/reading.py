"""How the logs were read, which every form of the report says."""

from collections.abc import Sequence
from typing import Any

from agspec_cli import inputs
from agspec_core.offline import spelling
from agspec_core.offline.replay import verdict
from agspec_core.offline.trajectory import Episode


class Reading:
    def __init__(self, episodes: Sequence[Episode], history: Sequence[Episode]) -> None:
        self.too_short = verdict.too_short(sum(each.token_count for each in episodes))
        self._unread = inputs.unread([*episodes, *history])
        self._spellings = spelling.description([each.trajectory for each in episodes])

    def notes(self) -> list[str]:
        unread = [inputs.unread_note(self._unread)] if self._unread else []
        return unread + [f"Tool calls are spelled with {'; and with '.join(self._spellings)}."] * bool(self._spellings)

    def as_json(self) -> dict[str, Any]:
        return {"unread": self._unread, "spellings": self._spellings, "no_verdict": self.too_short or None}
