"""Runs made-up requests through a worker, with no scheduler, and forces them along fixed texts."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.patches.forced_sampling import replaced_logits
from agspec_adapters.vllm.setup import drafter
from agspec_adapters.vllm.worker.self_check.dummy_requests import DummyRequest

_FORCED_LOGIT = 1e4


@dataclass(frozen=True)
class Draft:
    length: int = 0
    wrong_at: int | None = None
    is_prompt: bool = False
    """Whether the request starts anew instead, with a prompt as long as this draft and the token before it."""

    @property
    def accepted(self) -> int:
        return self.length if self.wrong_at is None else self.wrong_at


@dataclass(frozen=True)
class Row:
    """What one request got from a step."""

    request: DummyRequest
    draft: Draft
    position: int
    """In its text, of the step's first token."""
    logits: Any
    """The model's own, after that token and each accepted one."""
    written: list[int]


class DummyRunner:
    def __init__(
        self, worker: Any, requests: Sequence[DummyRequest], blocks: Sequence[Any], *, exact_counts: bool
    ) -> None:
        """`blocks`: the tensors that hold the requests' part of the cache."""
        self.steps = 0
        self._blocks = blocks
        self._worker, self._runner = worker, worker.model_runner
        self._exact_counts = exact_counts
        self._depth = drafter.depth_of(self._runner.speculative_config)
        self._positions: dict[
            DummyRequest, int
        ] = {}  # Of each running request: how many of its tokens have been computed.
        self._rejected: dict[DummyRequest, int] = {}  # Of the room that it had in its last step.
        self._texts = list(dict.fromkeys(request.text for request in requests))
        longest, device = max(len(text.tokens) for text in self._texts), self._runner.device
        self._script = torch.tensor([text.tokens + (0,) * (longest - len(text.tokens)) for text in self._texts]).to(
            device
        )
        self._text_of_slot = torch.zeros(self._runner.max_num_reqs, dtype=torch.int64, device=device)
        self._logits: list[Any] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        runner = self._runner
        runner.kv_connector.set_disabled(True)
        try:
            with replaced_logits(runner, self._keep_and_force), runner.eplb.suppress(), torch.inference_mode():
                try:
                    self.start_afresh()
                    yield
                finally:
                    self.start_afresh()
        finally:
            runner.kv_connector.set_disabled(False)
            runner.speculator.reset_state()

    def prepare(self, needs: Mapping[DummyRequest, int]) -> None:
        """Has a request run on each of these requests, with that many tokens of its text left."""
        starting = [
            request
            for request, need in needs.items()
            if self._positions.get(request, request.text.end) + need > request.text.end
        ]
        is_crowded = len(self._positions.keys() | needs.keys()) > self._runner.max_num_reqs
        self.finish(
            [request for request in self._positions if request in starting or (is_crowded and request not in needs)]
        )
        self._prefill({request: request.start for request in starting})

    def logits_as_a_prompt(self, request: DummyRequest) -> Any:
        """After each token that the request's text would be decoded from. It ends every request."""
        self.finish()
        hidden = self._prefill({request: request.text.end}, keep_hidden=True)
        self.finish()
        return self._runner.model_state.compute_sample_logits(torch.cat(hidden)[request.text.start :])

    def launch(self, drafts: Mapping[DummyRequest, Draft]) -> Any:
        """Returns the step's output, which may still be on its way."""
        step, width = self._empty_step(), self._runner.num_speculative_steps
        for request, draft in drafts.items():
            if draft.is_prompt:
                _schedule(step, request, 0, 1 + draft.length, prompt_len=1 + draft.length)
                self._positions[request] = (
                    request.text.end
                )  # Its text counts as used up, so its next trial starts it again.
                continue
            position = self._positions[request]
            if tokens := list(request.text.tokens[position + 1 : position + 1 + draft.length]):
                if draft.wrong_at is not None:
                    tokens[draft.wrong_at] = (tokens[draft.wrong_at] + 1) % self._runner.vocab_size
                step.scheduled_spec_decode_tokens[request.key] = tokens
            # In the fast mode the scheduler takes it that the last step's room was filled and accepted.
            is_exact = self._exact_counts and any(each.length and not each.is_prompt for each in drafts.values())
            _schedule(step, request, position + (0 if is_exact else self._rejected.get(request, 0)), 1 + draft.length)
            self._positions[request] += 1 + draft.accepted
            self._rejected[request] = (width - draft.accepted) * self._runner.scheduler_config.async_scheduling
        return self._run(step)

    def step(self, drafts: Mapping[DummyRequest, Draft]) -> list[Row]:
        positions, requests = dict(self._positions), {request.key: request for request in drafts}
        output = versions.sampled_output(self.launch(drafts)).get_output()
        logits, rows = self._logits[0] if len(self._logits) == 1 else torch.cat(self._logits), []
        for key, written in zip(output.req_ids, output.sampled_token_ids, strict=True):
            request, draft = requests[key], drafts[requests[key]]
            if draft.is_prompt:
                logits = logits[1:]
                continue
            rows.append(Row(request, draft, positions[request], logits[: 1 + draft.accepted], written))
            logits = logits[1 + draft.length :]
        return rows

    def proposal(self, request: DummyRequest) -> list[int]:
        """The model drafter's, after the last step."""
        states = self._runner.req_states
        return list(states.draft_tokens[states.req_id_to_index[request.key], : self._depth].tolist())

    def start_afresh(self) -> None:
        """Warm-up or a fault may have left numbers in the cache that spoil even the positions that attention masks."""
        self.finish()
        for blocks in self._blocks:
            blocks.zero_()
        torch.accelerator.synchronize()

    def finish(self, requests: Sequence[DummyRequest] | None = None) -> None:
        step = SchedulerOutput.make_empty()
        for request in list(self._positions) if requests is None else requests:
            step.finished_req_ids.add(request.key)
            del self._positions[request]
            self._rejected.pop(request, None)
        if step.finished_req_ids:
            self._worker.execute_model(step)

    def _keep_and_force(self, logits: Any, row_slots: Any, positions: Any) -> Any:
        """Keeps the model's own logits, and returns logits that favour the next token of each request's text."""
        self._logits.append(logits)
        tokens = self._script[self._text_of_slot[row_slots], positions + 1]
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], _FORCED_LOGIT)

    def _prefill(self, ends: Mapping[DummyRequest, int], *, keep_hidden: bool = False) -> list[Any]:
        runner = self._runner
        hidden: list[Any] = []
        extra = runner.speculative_config.max_num_new_slots_for_drafting
        while waiting := [request for request, end in ends.items() if self._positions.get(request, 0) < end]:
            step, left = self._empty_step(), runner.max_num_tokens
            for request in itertools.takewhile(lambda _: left > extra, waiting):  # noqa: B023
                position = self._positions.get(request, 0)
                count = min(ends[request] - position, left - extra)
                _schedule(step, request, position, count, prompt_len=0 if position else ends[request])
                self._positions[request], left = position + count, left - count - extra
            self._run(step, hidden if keep_hidden else None)
            torch.accelerator.synchronize()  # The next step reuses this one's staging buffers.
        return hidden

    def _empty_step(self) -> Any:
        step = SchedulerOutput.make_empty()
        step.num_spec_tokens_to_schedule = self._depth or self._runner.num_speculative_steps
        return step

    def _run(self, step: SchedulerOutput, hidden: list[Any] | None = None) -> Any:
        self.steps += 1
        self._logits.clear()
        self._worker.execute_model(step)
        for request in self._positions if step.scheduled_new_reqs else ():
            self._text_of_slot[self._runner.req_states.req_id_to_index[request.key]] = self._texts.index(request.text)
        if hidden is not None:
            hidden.append(self._runner.execute_model_state.hidden_states[: step.total_num_scheduled_tokens].clone())
        return self._worker.sample_tokens(None)


def _schedule(step: SchedulerOutput, request: DummyRequest, computed: int, count: int, prompt_len: int = 0) -> None:
    """With a `prompt_len`, as a new request."""
    step.num_scheduled_tokens[request.key] = count
    step.total_num_scheduled_tokens += count
    if prompt_len:
        prompt = list(request.text.tokens[:prompt_len])
        # With a seed, it draws nothing from the engine's own random numbers.
        params = SamplingParams(temperature=float(request.samples), seed=0, max_tokens=len(request.text.tokens))
        step.scheduled_new_reqs.append(
            NewRequestData(request.key, prompt, [], params, None, request.blocks, 0, None, prefill_token_ids=prompt)
        )
        return
    cached = step.scheduled_cached_reqs
    cached.req_ids.append(request.key)
    cached.new_block_ids.append(None)
    cached.num_computed_tokens.append(computed)
    cached.num_output_tokens.append(max(0, computed + 1 - request.start))
