"""Plays logged agents against an engine: each makes its next call as soon as its last one ends."""

import itertools
import shlex
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from agspec_adapters import Session
from agspec_adapters.vllm.bench.engine import Engine
from agspec_cli.bench import chats
from agspec_cli.bench.methods import POLICIES, Model
from agspec_core.offline.trajectory import Episode, TokenizedCall


class _Submitted(NamedTuple):
    request_id: str
    logged_reply: list[int]


_Agent = Iterator[_Submitted]
"""An agent submits one call to the engine each time it is advanced."""


@dataclass(frozen=True)
class Job:
    model: Model
    method: str
    concurrency: int
    episodes: Sequence[Episode]
    """An episode is one logged agent run, as tokens."""
    history: Sequence[Episode] = ()
    """These other logged runs fill the cache of vLLM's `suffix`, or AgSpec's global corpus. `ngram` ignores them."""
    sidecar_flags: Sequence[str] = ()
    wait_indexed: bool = False
    temperature: float = 0
    proposals: Sequence[Sequence[list[list[int]]]] = ()
    """A model drafter with random weights is made to propose these tokens, by session, call and written token."""

    @property
    def tokens(self) -> int:
        return sum(each.token_count for each in self.episodes)


@dataclass
class _Call:
    agent: _Agent
    logged: list[int]
    began: float
    written: list[int] = field(default_factory=list)


class Agents:
    def __init__(self, engine: Engine, job: Job) -> None:
        self._engine = engine
        self._job = job
        self.failures: Counter[str] = Counter()
        self.tokens = 0
        self.steps = 0
        self.seconds = 0.0
        self.first_token_seconds: list[float] = []
        self.turn_seconds: list[float] = []
        self._clock_zero = 0.0
        self._running: dict[str, _Call] = {}
        # Chat templates are applied before the clock starts.
        self._waiting = deque(self._agent(n, each, self._prompts(each)) for n, each in enumerate(job.episodes))

    def advance(self, tokens: int) -> None:
        """Runs the engine, on the clock, until `tokens` tokens are written in all, or no call is left."""
        self._clock_zero = time.perf_counter() - self.seconds
        while self.tokens < tokens and (self._waiting or self._running):
            while self._waiting and len(self._running) < self._job.concurrency:
                self._next_call(self._waiting.popleft())
            for request_id, new_tokens, finished in self._engine.step():
                call = self._running[request_id]
                if not call.written:
                    self.first_token_seconds.append(self._now() - call.began)
                call.written += new_tokens
                self.tokens += len(new_tokens)
                self.steps += 1
                if finished:
                    if self._job.model.forced and call.written != call.logged:
                        raise RuntimeError(f"{self._job.method} changed the tokens of call {request_id}")
                    self.turn_seconds.append(self._now() - call.began)
                    del self._running[request_id]
                    self._next_call(call.agent)
        self.seconds = self._now()

    def _now(self) -> float:
        """Returns the seconds that this engine has run. The clock stands still while another engine has its turn."""
        return time.perf_counter() - self._clock_zero

    def _next_call(self, agent: _Agent) -> None:
        began = self._now()
        if submitted := next(agent, None):
            self._running[submitted.request_id] = _Call(agent, submitted.logged_reply, began)

    def _prompts(self, episode: Episode) -> list[list[int] | None]:
        """Returns each call's prompt in the chat template, or None to use the messages' tokens end to end.

        Later prompts hold the logged replies, whatever the model wrote.
        """
        if self._job.model.forced:
            return [None] * len(episode.calls)
        offered = chats.tools(episode.trajectory)
        hello = [{"role": "user", "content": "Hello."}]
        # A chat template that gives the same prompt with and without tools does not support them.
        with_tools = self._engine.chat_prompt(hello, offered) != self._engine.chat_prompt(hello)
        each_call = itertools.islice(chats.chats(episode.trajectory, with_tools=with_tools), len(episode.calls))
        return [self._engine.chat_prompt(messages, offered) for messages in each_call]

    def _agent(self, number: int, episode: Episode, prompts: list[list[int] | None]) -> _Agent:
        trajectory = episode.trajectory
        session = None
        if self._job.method in POLICIES:
            session = Session(edit_format=trajectory.edit_format, tool_call_format=trajectory.tool_call_format)
        for turn, (call, chat_prompt) in enumerate(zip(episode.calls, prompts, strict=True)):
            tags: dict[str, object] = {**self._send_inputs(session, call)} if session else {}
            if self._job.proposals:
                tags["propose"] = self._job.proposals[number][turn]
            reply = call.output.tolist()[: self._engine.max_len - 1]
            # What does not fit the model's context is cut from the prompt's start.
            prompt = (chat_prompt or call.prompt.tolist())[len(reply) - self._engine.max_len :]
            self._engine.submit(f"{number}.{turn}", prompt, reply, tags, self._job.temperature)
            yield _Submitted(f"{number}.{turn}", reply)
        if session:
            session.close()
            self.failures.update(session.failures)

    def _send_inputs(self, session: Session, call: TokenizedCall) -> dict[str, str]:
        """Sends the call's files and tool results to the sidecar, and returns the `vllm_xargs` for its request."""
        for file in call.call.files:
            session.open_file(file.path, file.text)
        for result in call.call.results:
            command = f"cat {shlex.quote(result.path)}" if result.path else result.command
            session.tool_output(result.text, command=command)
        if self._job.wait_indexed and not session.wait_indexed(60):
            raise RuntimeError("the files were not indexed")
        return dict(session.tag(role=call.call.role)["extra_body"]["vllm_xargs"])
