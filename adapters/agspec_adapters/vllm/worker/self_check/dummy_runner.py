"""Runs dummy requests through a worker, with no scheduler, and forces them along fixed texts."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.patches.forced_sampling import replaced_logits
from agspec_adapters.vllm.setup import drafter
from agspec_adapters.vllm.worker.self_check.dummy_requests import DummyRequest

_FORCED_LOGIT = 1e4


@dataclass(frozen=True)
class Draft:
    """Describes a draft that follows the request's text, except for a wrong token at the index `wrong_at`."""

    length: int = 0
    wrong_at: int | None = None
    is_prompt: bool = False
    """If set, the request gets no draft, but starts anew with a prompt of `1 + length` tokens."""

    @property
    def accepted(self) -> int:
        return self.length if self.wrong_at is None else self.wrong_at


@dataclass(frozen=True)
class Row:
    """What one request got from a step."""

    request: DummyRequest
    draft: Draft
    position: int
    """The index of the step's first token in the request's text."""
    logits: Tensor
    """The model's own logits, after the step's first token and after each accepted one."""
    written: list[int]


class DummyRunner:
    def __init__(
        self, worker: Any, requests: Sequence[DummyRequest], blocks: Sequence[Tensor], *, exact_counts: bool
    ) -> None:
        """`blocks` holds the requests' part of the cache. With `exact_counts`, drafts get exact context lengths."""
        self.steps = 0
        self._blocks = blocks
        self._worker = worker
        self._runner = worker.model_runner
        self._exact_counts = exact_counts
        self._depth = drafter.depth_of(self._runner.speculative_config)
        self._positions: dict[DummyRequest, int] = {}
        """How many tokens of each running request have been computed."""
        self._unused_room: dict[DummyRequest, int] = {}
        """How many tokens vLLM's async scheduler would have reserved in vain in each request's last step."""
        self._texts = list(dict.fromkeys(request.text for request in requests))
        device = self._runner.device
        longest = max(len(text.tokens) for text in self._texts)
        padded = [text.tokens + (0,) * (longest - len(text.tokens)) for text in self._texts]
        self._text_tokens = torch.tensor(padded).to(device)
        self._text_of_slot = torch.zeros(self._runner.max_num_reqs, dtype=torch.int64, device=device)
        self._logits: list[Tensor] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Takes the worker over for dummy steps, and leaves it with no request and with their blocks zeroed."""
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
        """Starts or restarts requests, so that each is running and has `needs[request]` tokens of its text left."""
        starting = [
            request
            for request, need in needs.items()
            if self._positions.get(request, request.text.end) + need > request.text.end
        ]
        is_crowded = len(self._positions.keys() | needs.keys()) > self._runner.max_num_reqs
        self._finish(
            [request for request in self._positions if request in starting or (is_crowded and request not in needs)]
        )
        self._prefill({request: request.start for request in starting})

    def logits_as_a_prompt(self, request: DummyRequest) -> Tensor:
        """Returns the logits for the decoded part of the request's text, read as a prompt. Finishes every request."""
        self._finish_all()
        hidden = self._prefill({request: request.text.end}, keep_hidden=True)
        self._finish_all()
        return self._runner.model_state.compute_sample_logits(torch.cat(hidden)[request.text.start :])

    def launch(self, drafts: Mapping[DummyRequest, Draft]) -> Any:
        """Starts a step and returns its output, which the device may still be computing."""
        step = self._empty_step()
        width = self._runner.num_speculative_steps
        is_exact = self._exact_counts and any(each.length and not each.is_prompt for each in drafts.values())
        for request, draft in drafts.items():
            if draft.is_prompt:
                _schedule(step, request, 0, 1 + draft.length, prompt_len=1 + draft.length)
                # The text counts as used up, so that the request's next trial restarts it.
                self._positions[request] = request.text.end
                continue
            position = self._positions[request]
            if tokens := list(request.text.tokens[position + 1 : position + 1 + draft.length]):
                if draft.wrong_at is not None:
                    tokens[draft.wrong_at] = (tokens[draft.wrong_at] + 1) % self._runner.vocab_size
                step.scheduled_spec_decode_tokens[request.key] = tokens
            # The async scheduler assumes that the last step had a draft of the full width, all of it accepted.
            overcount = 0 if is_exact else self._unused_room.get(request, 0)
            _schedule(step, request, position + overcount, 1 + draft.length)
            self._positions[request] += 1 + draft.accepted
            if self._runner.scheduler_config.async_scheduling:
                self._unused_room[request] = width - draft.accepted
        return self._run(step)

    def step(self, drafts: Mapping[DummyRequest, Draft]) -> list[Row]:
        """Runs a step to its end, and returns a row for each request that is not a prompt."""
        positions = dict(self._positions)
        requests = {request.key: request for request in drafts}
        output = versions.sampled_output(self.launch(drafts)).get_output()
        logits = self._logits[0] if len(self._logits) == 1 else torch.cat(self._logits)
        rows = []
        for key, written in zip(output.req_ids, output.sampled_token_ids, strict=True):
            request = requests[key]
            draft = drafts[request]
            if draft.is_prompt:
                logits = logits[1:]
                continue
            rows.append(Row(request, draft, positions[request], logits[: 1 + draft.accepted], written))
            logits = logits[1 + draft.length :]
        return rows

    def proposal(self, request: DummyRequest) -> list[int]:
        """Returns what the model drafter proposed for the request after the last step."""
        states = self._runner.req_states
        return list(states.draft_tokens[states.req_id_to_index[request.key], : self._depth].tolist())

    def start_afresh(self) -> None:
        """Finishes every request and zeroes their blocks.

        Warm-up or a fault may have left numbers in the cache that spoil even the positions that attention masks.
        """
        self._finish_all()
        for blocks in self._blocks:
            blocks.zero_()
        torch.accelerator.synchronize()

    def _finish_all(self) -> None:
        self._finish(list(self._positions))

    def _finish(self, requests: Sequence[DummyRequest]) -> None:
        step = SchedulerOutput.make_empty()
        for request in requests:
            step.finished_req_ids.add(request.key)
            del self._positions[request]
            self._unused_room.pop(request, None)
        if step.finished_req_ids:
            self._worker.execute_model(step)

    def _keep_and_force(self, logits: Tensor, row_slots: Tensor, positions: Tensor) -> Tensor:
        """Keeps the model's own logits, and returns logits that favour the next token of each request's text."""
        self._logits.append(logits)
        tokens = self._text_tokens[self._text_of_slot[row_slots], positions + 1]
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], _FORCED_LOGIT)

    def _prefill(self, ends: Mapping[DummyRequest, int], *, keep_hidden: bool = False) -> list[Tensor]:
        """Reads each request's text up to its end as a prompt. Returns each step's hidden states, if asked to."""
        runner = self._runner
        hidden: list[Tensor] = []
        drafter_slots = runner.speculative_config.max_num_new_slots_for_drafting
        while waiting := [request for request, end in ends.items() if self._positions.get(request, 0) < end]:
            step = self._empty_step()
            budget = runner.max_num_tokens
            for request in waiting:
                if budget <= drafter_slots:
                    break
                position = self._positions.get(request, 0)
                count = min(ends[request] - position, budget - drafter_slots)
                _schedule(step, request, position, count, prompt_len=0 if position else ends[request])
                self._positions[request] = position + count
                budget -= count + drafter_slots
            self._run(step, hidden if keep_hidden else None)
            torch.accelerator.synchronize()  # The next step reuses this one's staging buffers.
        return hidden

    def _empty_step(self) -> SchedulerOutput:
        step = SchedulerOutput.make_empty()
        step.num_spec_tokens_to_schedule = self._depth or self._runner.num_speculative_steps
        return step

    def _run(self, step: SchedulerOutput, hidden: list[Tensor] | None = None) -> Any:
        self.steps += 1
        self._logits.clear()
        self._worker.execute_model(step)
        if step.scheduled_new_reqs:
            for request in self._positions:
                slot = self._runner.req_states.req_id_to_index[request.key]
                self._text_of_slot[slot] = self._texts.index(request.text)
        if hidden is not None:
            hidden.append(self._runner.execute_model_state.hidden_states[: step.total_num_scheduled_tokens].clone())
        return self._worker.sample_tokens(None)


def _schedule(step: SchedulerOutput, request: DummyRequest, computed: int, count: int, prompt_len: int = 0) -> None:
    """Adds `count` tokens of the request to the step. With a `prompt_len`, the request is added as a new one."""
    step.num_scheduled_tokens[request.key] = count
    step.total_num_scheduled_tokens += count
    if prompt_len:
        prompt = list(request.text.tokens[:prompt_len])
        temperature = 1.0 if request.samples else 0.0
        # The seed keeps the request from drawing on the engine's own random numbers.
        params = SamplingParams(temperature=temperature, seed=0, max_tokens=len(request.text.tokens))
        step.scheduled_new_reqs.append(
            NewRequestData(request.key, prompt, [], params, None, request.blocks, 0, None, prefill_token_ids=prompt)
        )
        return
    cached = step.scheduled_cached_reqs
    cached.req_ids.append(request.key)
    cached.new_block_ids.append(None)
    cached.num_computed_tokens.append(computed)
    cached.num_output_tokens.append(max(0, computed + 1 - request.start))
