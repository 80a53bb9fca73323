"""Records plain decoding of fixed texts, with which the self-check at start-up compares steps that have drafts.

Log-probabilities are compared, as in 16 bits a near-tie flips a token without any fault.
"""

import torch
from torch import Tensor

from agspec_adapters.vllm.worker.ranks import holds_on_all_ranks
from agspec_adapters.vllm.worker.self_check.dummy_requests import CannotCheckError, DummyRequest, DummyRequests, Text
from agspec_adapters.vllm.worker.self_check.dummy_runner import Draft, DummyRunner, Row

_TIMES_ROUNDING = 4  # The tolerance is this multiple of the largest gap that rounding alone causes.
# The tolerance stays within these fractions of the gap between neighbouring positions, which a wrong context gives.
_LEAST_FRACTION = 0.05
_MOST_FRACTION = 0.75
_LEAST_LOGPROB = -1e5  # With this floor, two results agree on the tokens that a model rules out.


class Reference:
    def __init__(self, dummy_runner: DummyRunner, requests: DummyRequests) -> None:
        """Decodes each text token by token. The caller must have switched the graphs off."""
        self._logprobs: dict[Text, Tensor] = {}
        self._proposals: dict[tuple[Text, int], list[int]] = {}
        from_the_start = [request for request in requests.all if request.start == request.text.start]
        one_per_text = list({request.text: request for request in reversed(from_the_start)}.values())
        rounding = []
        neighbours = []
        while batch := one_per_text[: requests.most_at_once]:
            del one_per_text[: len(batch)]
            self._decode(dummy_runner, batch)
            for request in batch:
                logprobs = self._logprobs[request.text]
                # Read as a prompt, the text takes other kernels, and so shows what rounding does on this hardware.
                rounding.append(_gaps(_logprobs(dummy_runner.logits_as_a_prompt(request)), logprobs))
                neighbours.append(_gaps(logprobs[1:], logprobs[:-1]))
        if not holds_on_all_ranks(bool(torch.cat(rounding).isfinite().all())):
            raise CannotCheckError("the model's logits are not finite, even without drafts or graphs")
        neighbour_gap = float(torch.cat(neighbours).median())
        for_rounding = _TIMES_ROUNDING * float(torch.cat(rounding).max())
        self.tolerance = min(max(for_rounding, _LEAST_FRACTION * neighbour_gap), _MOST_FRACTION * neighbour_gap)
        self.is_conclusive = holds_on_all_ranks(for_rounding <= self.tolerance)
        """This is false if rounding, as with 4-bit activations, is coarse enough to pass for a fault or hide one."""

    def fault(self, row: Row) -> str:
        """Returns how one request's result of a step differs from plain decoding, or "" if it is right."""
        text = row.request.text
        count = 1 + row.draft.accepted
        first = row.position - text.start
        gap = float(_gaps(_logprobs(row.logits), self._logprobs[text][first : first + count]).max())
        if not gap <= self.tolerance:
            return f"log-probabilities were {gap:.3g} from plain decoding's, where {self.tolerance:.3g} is allowed"
        if tuple(row.written) != text.tokens[row.position + 1 : row.position + 1 + count]:
            return f"the verifier wrote {len(row.written)} tokens, which are not the {count} that it should have"
        return ""

    def proposal(self, row: Row) -> list[int]:
        """Returns what the model drafter proposed, without graphs, at the position that the row has reached."""
        return self._proposals[row.request.text, row.position + row.draft.accepted]

    def _decode(self, dummy_runner: DummyRunner, batch: list[DummyRequest]) -> None:
        span = batch[0].text.end - batch[0].text.start
        dummy_runner.prepare(dict.fromkeys(batch, span))
        decoded: dict[Text, list[Tensor]] = {request.text: [] for request in batch}
        for _ in range(span):
            for row in dummy_runner.step(dict.fromkeys(batch, Draft())):
                decoded[row.request.text].append(_logprobs(row.logits))
                self._proposals[row.request.text, row.position] = dummy_runner.proposal(row.request)
        for request in batch:
            self._logprobs[request.text] = torch.cat(decoded.pop(request.text))


def _logprobs(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32).clamp_(min=_LEAST_LOGPROB)


def _gaps(first: Tensor, second: Tensor) -> Tensor:
    """Returns the standard deviation of each row's differences.

    The largest difference would follow a few unlikely tokens, which rounding moves the most.
    """
    return (first - second).std(-1)
