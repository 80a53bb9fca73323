"""Chooses the steps that the self-check runs at start-up, to see that drafts do not change the model's logits."""

import math
from collections.abc import Iterator, Sequence

from agspec_adapters.vllm.draft_limits import DraftLimits
from agspec_adapters.vllm.worker.self_check.dummy_requests import DummyRequest, DummyRequests
from agspec_adapters.vllm.worker.self_check.dummy_runner import Draft

Trial = dict[DummyRequest, Draft]
"""A trial is one step to try: its requests, each with its draft."""

_KERNEL_EDGES = (1, 2, 7, 8, 15, 16)  # Attention and recurrent kernels change their path at these lengths.


def longest(trial: Trial) -> int:
    """Returns the length of the trial's longest draft."""
    return max(draft.length for draft in trial.values() if not draft.is_prompt)


def undrafted(trial: Trial) -> Trial:
    """Returns the trial without its drafts. Its prompts stay."""
    return {request: draft if draft.is_prompt else Draft() for request, draft in trial.items()}


def tokens(trial: Trial) -> int:
    return sum(1 + draft.length for draft in trial.values())


class Trials:
    def __init__(self, requests: DummyRequests, limits: DraftLimits, max_tokens: int) -> None:
        """`max_tokens` bounds every step, in which a request takes one token more than its draft has."""
        self._requests = requests
        self._is_uniform = bool(limits.uniform_lens)
        self._max_tokens = min(max_tokens, limits.max_tokens)
        max_len = min(limits.width, requests.longest_draft, self._max_tokens - 1)
        allowed_lens = limits.uniform_lens or range(max_len + 1)
        self._lens = [length for length in allowed_lens if 0 < length <= max_len]

    def to_check(self, request_counts: Sequence[int], sizes: Sequence[int]) -> list[Trial]:
        """Returns all trials, with the shortest drafts first.

        `request_counts` describes the graphs for steps without drafts, and `sizes` (in tokens) those with drafts.
        """
        requests = self._requests
        short_and_long = [*requests.short[:1], *requests.long]
        alone = [[request] for request in short_and_long]
        few = [*short_and_long, *requests.short[1:2]][: requests.most_at_once]
        graph_batches = [requests.short[:count] for count in request_counts if count <= len(requests.short)]
        trials = [dict.fromkeys(batch, Draft()) for batch in [*alone, few, *graph_batches]]
        for length in self._lens:
            if self._is_uniform or length in (*_KERNEL_EDGES, self._lens[-1]):
                trials += [dict.fromkeys(batch, Draft(length)) for batch in alone]
                wrong = [Draft(length, wrong_at) for wrong_at in sorted({0, length // 2, length - 1})]
                trials += self._spread(wrong, few)
                trials += [{request: Draft(length, wrong_at=length // 2)} for request in requests.sampled]
                trials += self._beside_a_prompt(Draft(length, wrong_at=(length + 1) // 2 if length > 1 else None))
        if not self._is_uniform:
            every_length = [Draft(length) for length in self._lens]
            trials += self._spread(every_length, requests.short[:3], without_drafts=requests.short[3:4])
        for number, size in enumerate(sizes):
            if trial := self.filling(size, few_requests=number % 2 == 0):
                trials.append(trial)
        return sorted(trials, key=longest)

    def filling(self, size: int, *, few_requests: bool, wrong_at: int | None = None) -> Trial:
        """Returns a step of `size` tokens, or as near as drafts of one length come. It is empty if there is none.

        `few_requests` prefers a few long drafts to many short ones. Each draft has a wrong token at `wrong_at`.
        """
        if not self._lens or not 1 < size <= self._max_tokens:
            return {}
        if self._is_uniform:
            return self._uniform_filling(size, few_requests, wrong_at)
        return self._ragged_filling(size, few_requests, wrong_at)

    def shortest_draft(self, request: DummyRequest) -> Trial:
        """Returns a step with the shortest possible draft. It is empty if the engine takes no drafts."""
        return {request: Draft(self._lens[0], wrong_at=0)} if self._lens else {}

    def _uniform_filling(self, size: int, few_requests: bool, wrong_at: int | None) -> Trial:
        requests = self._requests.short
        fitting = [length for length in self._lens if 0 < size // (1 + length) <= len(requests)]
        if not fitting:
            return {}
        least_padding = min(size % (1 + length) for length in fitting)
        best = [length for length in fitting if size % (1 + length) == least_padding]
        length = max(best) if few_requests else min(best)
        return dict.fromkeys(requests[: size // (1 + length)], Draft(length, wrong_at))

    def _ragged_filling(self, size: int, few_requests: bool, wrong_at: int | None) -> Trial:
        requests = self._requests.short
        count = math.ceil(size / (1 + self._lens[-1]))
        if not few_requests:
            count = max(count, min(len(requests), size // 4))
        if count > len(requests):
            return {}
        trial = {}
        for number, request in enumerate(requests[:count]):
            length = (size + number) // count - 1  # The requests share the tokens as evenly as they can.
            trial[request] = Draft(length, wrong_at if length else None)
        return trial

    def _beside_a_prompt(self, draft: Draft) -> list[Trial]:
        """Returns a step with the draft and a prompt, if both fit.

        The prompt has as many tokens as a request with the longest draft, so it is the easiest to mistake for one.
        """
        requests = self._requests
        prompt_len = min(1 + requests.longest_draft, self._max_tokens - 1 - draft.length)
        if len(requests.short) < 2 or prompt_len < 1:
            return []
        return [{requests.short[0]: draft, requests.short[1]: Draft(prompt_len - 1, is_prompt=True)}]

    def _spread(
        self, drafts: list[Draft], requests: Sequence[DummyRequest], without_drafts: Sequence[DummyRequest] = ()
    ) -> Iterator[Trial]:
        """Yields steps that hand out `drafts` to `requests` until the list is empty.

        The requests in `without_drafts` join each step that has room for them.
        """
        room = self._max_tokens - len(without_drafts)
        while drafts:
            trial = {requests[0]: drafts.pop()}
            for request in requests[1:]:
                if drafts and tokens(trial) + 1 + drafts[-1].length <= room:
                    trial[request] = drafts.pop()
            if tokens(trial) <= room:
                trial |= dict.fromkeys(without_drafts, Draft())
            yield trial
