"""Does teacher forcing on the V2 model runner, on a GPU or its CPU stand-in, for benchmarks and tests only.

Forward passes, verification and sampling stay real. The logged token's logit is raised on the device, so nothing
here waits for a step, and asynchronous scheduling overlaps as it would in production. A model drafter runs too, and its
proposals are then replaced with scripted ones.
"""

from typing import Any

import torch

from agspec_adapters.vllm.protocols import SchedulerOutput
from agspec_adapters.vllm.v2 import PlatformWorker, Worker  # type: ignore[attr-defined]

_UNSCRIPTED = -1


class _Script:
    """Holds, for each request slot and position, the next token, and then the tokens that the drafter must propose."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        depth = runner.speculator.num_speculative_steps if hasattr(runner.speculator, "model") else 0
        # A draft may reach past the longest sequence.
        shape = runner.max_num_reqs, runner.max_model_len + runner.decode_query_len, 1 + depth
        self._tokens = torch.full(shape, _UNSCRIPTED, dtype=torch.int32, device=runner.device)
        self._add_requests = runner.add_requests
        runner.add_requests = self._add_with_scripts
        self._sample = runner.sample
        runner.sample = self._sample_forced
        if depth:
            self._propose = runner.speculator.propose
            runner.speculator.propose = self._propose_forced

    def _add_with_scripts(self, step: SchedulerOutput) -> None:
        self._add_requests(step)
        for request in step.scheduled_new_reqs:
            rows = self._tokens[self._runner.req_states.req_id_to_index[request.req_id]].fill_(_UNSCRIPTED)
            given = request.sampling_params.extra_args or {}
            for columns, name in ((slice(1), "force"), (slice(1, None), "propose")):
                if given.get(name):
                    staged = torch.tensor(given[name], dtype=rows.dtype, pin_memory=rows.is_cuda)
                    staged = staged.view(len(staged), -1).to(rows.device, non_blocking=True)
                    rows[request.prompt_len - 1 :][: len(staged), columns] = staged

    def _sample_forced(self, hidden_states: Any, batch: Any, *rest: Any) -> Any:
        tokens = self._tokens[batch.expanded_idx_mapping, batch.positions[batch.logits_indices], :1].long()
        model_state = self._runner.model_state
        columns = tokens.clamp(min=0)
        compute = model_state.compute_sample_logits

        def compute_forced(states: Any) -> Any:
            logits = compute(states)
            return logits.scatter_(1, columns, torch.where(tokens == _UNSCRIPTED, logits.gather(1, columns), 1e4))

        model_state.compute_sample_logits = compute_forced
        try:
            return self._sample(hidden_states, batch, *rest)
        finally:
            model_state.compute_sample_logits = compute

    def _propose_forced(self, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        proposed = self._propose(input_batch, *args, **kwargs).clone()
        slots = input_batch.idx_mapping
        scripted = self._tokens[slots, self._runner.req_states.num_computed_tokens.gpu[slots] - 1, 1:]
        own = proposed[:, : scripted.shape[1]]
        scripted = scripted[:, : own.shape[1]]
        own.copy_(torch.where(scripted == _UNSCRIPTED, own, scripted))
        return proposed


class _Forcing:
    model_runner: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)  # type: ignore[misc]
        _Script(self.model_runner)


class PlainWorker(_Forcing, PlatformWorker):
    pass


class AgSpecWorker(_Forcing, Worker):
    pass
