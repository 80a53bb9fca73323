"""Reads the `logs` to replay and the `history` to draft from, and notes for the report how they were read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agspec_adapters.vllm.setup.width import MAX_WIDTH, Width
from agspec_cli import inputs
from agspec_cli.replay import width
from agspec_core.offline import spelling
from agspec_core.offline.replay import verdict
from agspec_core.text.tokenizer import Caching
from agspec_proto.settings import Settings


class Reading:
    def __init__(self, logs: Sequence[Path], history: Sequence[Path], settings: Settings, model: str | None) -> None:
        measured = inputs.read_logs(logs)
        self._tokenizer_name, tokenizer = inputs.tokenizer_for(settings.tokenizer, model, measured)
        self.tokenizer = Caching(tokenizer)
        speller = spelling.Speller(model, settings.tokenizer, inputs.warn)
        self.episodes = inputs.episodes(measured, tokenizer, speller)
        self.history = inputs.episodes(inputs.read_logs(history), tokenizer, speller)
        if {each.trajectory.calls for each in self.episodes} & {each.trajectory.calls for each in self.history}:
            inputs.warn("some sessions are also in the history, which inflates every figure")

        logged_models = [each.model for each in measured]
        self.model = model or (self._tokenizer_name if self._tokenizer_name in logged_models else "")
        """The model to serve is empty unless the user has named it, or the logs name one that is on this machine."""
        models = [model] if model else [settings.tokenizer or "", *logged_models]
        self.width = Width(settings.cap, "you set --cap") if settings.cap else width.usual(models)
        self.tokens = sum(each.token_count for each in self.episodes)
        self.too_short = verdict.too_short(self.tokens)
        self._unread = inputs.unread([*self.episodes, *self.history])  # These message parts were not understood.
        self._spellings = spelling.description([each.trajectory for each in self.episodes])

    def notes(self) -> list[str]:
        calls = sum(len(each.calls) for each in self.episodes)
        notes = [
            f"Read {len(self.episodes)} sessions, with {calls:,} replies of {self.tokens:,} tokens "
            f"(tokenizer: {self._tokenizer_name})."
        ]
        if self.width.tokens != MAX_WIDTH:
            notes[0] += f" Drafts are at most {self.width.tokens} tokens long, as {self.width.reason}."
        if self._unread:
            notes.append(inputs.unread_note(self._unread))
        if self._spellings:
            notes.append(f"Tool calls are spelled with {'; and with '.join(self._spellings)}.")
        return notes

    def as_json(self) -> dict[str, Any]:
        return {"unread": self._unread, "spellings": self._spellings, "no_verdict": self.too_short or None}
