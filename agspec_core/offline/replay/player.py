"""Replays episodes, which are logged sessions as tokens, through the same C++ drafting code that serves an engine."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from agspec_core import _native
from agspec_core.corpora.live import Indexer
from agspec_core.corpora.respelling import Respeller
from agspec_core.offline.replay.score import NO_DRAFT, CallScore, Score, Verification, verify
from agspec_core.offline.trajectory import Episode, TokenizedCall
from agspec_core.text.forms import Form, forms_for
from agspec_core.text.tokenizer import Tokenizer

Progress = Callable[[int], None]
"""A progress callback gets the number of tokens just replayed."""

_CONTEXT_ONLY_TOKENS = 16  # Without `Sources.prompts`, a request gets only this much of its prompt's end.


@dataclass(frozen=True)
class Sources:
    """Sources choose which of a session's own text is indexed. The defaults match a sidecar that is sent all of it."""

    scope: Literal["session", "call"] = "session"
    """With "call", a request sees only its own prompt and output."""
    prompts: bool = True
    tool_outputs: bool = True
    files: bool = True
    forms: bool = True
    """If true, text is also indexed as the model may rewrite it, such as in a diff or a JSON string."""


class RespellingBatch(_native.Batch):
    """Between steps, this batch indexes text again with the escapes and indentation that a reply copies it in.

    As in the sidecar, text that is indexed after one step first serves the step after next.
    """

    def __init__(self, policy: _native.Policy, tokenizer: Tokenizer) -> None:
        self._copies = _native.CopyQueue()
        self._respeller = Respeller(tokenizer)
        super().__init__(policy, copies=self._copies)

    def step(self, **columns: Any) -> _native.Drafts:
        drafts = super().step(**columns)
        while copy := self._copies.take(timeout_s=0):
            self._respeller.respell(copy)
        return drafts


@dataclass(frozen=True)
class Player:
    tokenizer: Tokenizer
    index_kind: _native.IndexKind = _native.IndexKind.sam
    progress: Progress = lambda tokens: None

    def play(self, episode: Episode, policy: _native.Policy, sources: Sources) -> list[CallScore]:
        batch = RespellingBatch(policy, self.tokenizer) if sources.forms else _native.Batch(policy)
        steps = []
        for call, index in self.indexed_calls(episode, sources):
            prompt = call.prompt if sources.prompts else call.prompt[-_CONTEXT_ONLY_TOKENS:]
            batch.start(0, index, call.call.role, prompt)
            steps.append(decode(batch, call.output.tolist()))
            self.progress(len(call.output))
        return call_scores(episode, steps)

    def indexed_calls(self, episode: Episode, sources: Sources) -> Iterator[tuple[TokenizedCall, _native.LiveIndex]]:
        """Yields each call with its index, which holds the files and tool outputs that came before the call."""
        trajectory = episode.trajectory
        forms = forms_for(diffs=trajectory.edit_format == "diff", json_tool_calls=trajectory.tool_call_format == "json")
        forms = forms if sources.forms else (Form.RAW,)
        live: dict[str, tuple[_native.LiveIndex, Indexer]] = {}
        for call in episode.calls:
            # A prompt that only grows holds the same text as the corpus of the call before it.
            key = call.call.role if sources.scope == "call" else ""
            if key not in live or (sources.scope == "call" and call.call.fresh):
                index = _native.LiveIndex(self.index_kind)
                live[key] = index, Indexer(index, self.tokenizer)
            index, indexer = live[key]
            if sources.files:
                for file in call.call.files:
                    indexer.add_file(file.path, file.text, forms)
            if sources.tool_outputs:
                for result in call.call.results:
                    indexer.add_tool_output(result.text, forms, result.command, result.path)
            yield call, index

    def play_all(self, episodes: Sequence[Episode], policy: _native.Policy, sources: Sources) -> Score:
        return Score([call for episode in episodes for call in self.play(episode, policy, sources)])


def call_scores(episode: Episode, steps: Sequence[list[Verification]]) -> list[CallScore]:
    turns: Counter[str] = Counter()
    scores = []
    for call, call_steps in zip(episode.calls, steps, strict=True):
        turns[call.call.role] += 1
        trajectory = episode.trajectory
        scores.append(CallScore(trajectory.id, trajectory.model, turns[call.call.role], call, call_steps))
    return scores


def decode(batch: _native.Batch, output: list[int]) -> list[Verification]:
    """Returns the steps in which request 0 writes `output`. Like an engine, the batch does not know its length."""
    steps = [NO_DRAFT]
    position = 0
    while True:
        end = position + steps[-1].accepted + 1
        drafts = batch.step(
            request_ids=[0],
            offsets=[position],
            token_counts=[end - position],
            verified_lens=[steps[-1].drafted],
            max_draft_lens=[_native.MAX_MATCH],
            finished=[int(end == len(output))],
            tokens=output[position:end],
        )
        if end == len(output):
            return steps
        position = end
        steps.append(verify(drafts.tokens, output, position, drafts.corpora[0]))
