"""What plain decoding gives for the self-check's texts, and how far from it a step may be.

Log-probabilities are compared, as in 16 bits a near-tie flips a token without any fault.
"""

from typing import Any

import torch
from vllm.v1.worker.gpu_worker import _min_across_ranks

from agspec_adapters.vllm.worker.self_check.dummy_requests import CannotCheckError, DummyRequests, Text
from agspec_adapters.vllm.worker.self_check.dummy_runner import Draft, DummyRunner, Row

_TIMES_ROUNDING = 4
# Of the gap between neighbouring positions, which is what a wrong context would give.
_LEAST_FRACTION, _MOST_FRACTION = 0.05, 0.75
_LEAST_LOGPROB = -1e5  # So that tokens that a model rules out agree.


class Reference:
    def __init__(self, dummy_runner: DummyRunner, requests: DummyRequests) -> None:
        """Decodes each text token by token. Have the graphs off meanwhile."""
        self._logprobs: dict[Text, Any] = {}
        self._proposals: dict[tuple[Text, int], list[int]] = {}
        firsts = [request for request in requests.all if request.start == request.text.start]
        waiting = list({request.text: request for request in reversed(firsts)}.values())
        rounding, neighbours = [], []
        while group := waiting[: requests.most_at_once]:
            del waiting[: len(group)]
            span = group[0].text.end - group[0].text.start
            dummy_runner.prepare(dict.fromkeys(group, span))
            decoded: dict[Text, list[Any]] = {request.text: [] for request in group}
            for _ in range(span):
                for row in dummy_runner.step(dict.fromkeys(group, Draft())):
                    decoded[row.request.text].append(_logprobs(row.logits))
                    self._proposals[row.request.text, row.position] = dummy_runner.proposal(row.request)
            for request in group:
                self._logprobs[request.text] = logprobs = torch.cat(decoded.pop(request.text))
                # The same text as a prompt takes other kernels, and so shows what rounding does on this hardware.
                rounding.append(_gaps(_logprobs(dummy_runner.logits_as_a_prompt(request)), logprobs))
                neighbours.append(_gaps(logprobs[1:], logprobs[:-1]))
        if not _min_across_ranks(int(torch.cat(rounding).isfinite().all())):
            raise CannotCheckError("the model's logits are not finite, even without drafts or graphs")
        apart = float(torch.cat(neighbours).median())
        for_rounding = _TIMES_ROUNDING * float(torch.cat(rounding).max())
        self.tolerance = min(max(for_rounding, _LEAST_FRACTION * apart), _MOST_FRACTION * apart)
        self.is_conclusive = bool(_min_across_ranks(for_rounding <= self.tolerance))
        """False where rounding is so coarse, as with 4-bit activations, that it may pass for a fault or hide one."""

    def fault(self, row: Row) -> str:
        """Empty if there is none."""
        text, count = row.request.text, 1 + row.draft.accepted
        first = row.position - text.start
        gap = float(_gaps(_logprobs(row.logits), self._logprobs[text][first : first + count]).max())
        if not gap <= self.tolerance:
            return f"log-probabilities were {gap:.3g} from plain decoding's, where {self.tolerance:.3g} is allowed"
        if tuple(row.written) != text.tokens[row.position + 1 : row.position + 1 + count]:
            return f"the verifier wrote {len(row.written)} tokens, which are not the {count} that it should have"
        return ""

    def proposal(self, row: Row) -> list[int]:
        """The model drafter's after that step."""
        return self._proposals[row.request.text, row.position + row.draft.accepted]


def _logprobs(logits: Any) -> Any:
    return logits.log_softmax(-1, dtype=torch.float32).clamp_(min=_LEAST_LOGPROB)


def _gaps(first: Any, second: Any) -> Any:
    """For each row. The largest difference would follow a few unlikely tokens, which rounding moves the most."""
    return (first - second).std(-1)
