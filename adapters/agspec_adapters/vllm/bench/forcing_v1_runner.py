"""Does teacher forcing on vLLM 0.32's CPU worker, for benchmarks and tests only.

Forward passes and verification stay real. Only the logits are changed, so that the greedy token is
the logged one. The V1 runner refuses logits processors beside speculation, so `compute_logits` is wrapped.
"""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker


class ForcingWorker(CPUWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        model = self.model_runner.model
        compute_logits = model.compute_logits
        model.compute_logits = lambda *inputs: self._force(compute_logits(*inputs))

    def reply(self, request: Any) -> list[int]:
        """Returns the tokens that a request must write."""
        return list((request.sampling_params.extra_args or {}).get("force", ()))

    def _force(self, logits: Any) -> Any:
        batch = self.model_runner.input_batch
        rows: list[int] = []
        tokens: list[int] = []
        row = 0
        for slot, request_id in enumerate(batch.req_ids):
            written = int(batch.num_tokens_no_spec[slot] - batch.num_prompt_tokens[slot])
            count = 1 + len(batch.spec_token_ids[slot])
            forced = self.reply(self.model_runner.requests[request_id])[written : written + count]
            rows += range(row, row + len(forced))
            tokens += forced
            row += count
        if rows:
            logits[rows, tokens] = 1e4
        return logits
