"""Which steps the self-check tries."""

from collections.abc import Iterator, Sequence

from agspec_adapters.vllm.draft_limits import DraftLimits
from agspec_adapters.vllm.worker.self_check.dummy_requests import DummyRequest, DummyRequests
from agspec_adapters.vllm.worker.self_check.dummy_runner import Draft

Trial = dict[DummyRequest, Draft]

_KERNEL_EDGES = (1, 2, 7, 8, 15, 16)  # Attention and recurrent kernels change their path at these lengths.


def longest(trial: Trial) -> int:
    return max(draft.length for draft in trial.values() if not draft.is_prompt)


def undrafted(trial: Trial) -> Trial:
    return {request: draft if draft.is_prompt else Draft() for request, draft in trial.items()}


def tokens(trial: Trial) -> int:
    return sum(1 + draft.length for draft in trial.values())


class Trials:
    def __init__(self, requests: DummyRequests, limits: DraftLimits, max_tokens: int) -> None:
        """`max_tokens`: of any step, if each request needs one more than its draft."""
        self._requests, self._is_uniform = requests, bool(limits.uniform_lens)
        self._max_tokens = min(max_tokens, limits.max_tokens)
        most = min(limits.width, requests.longest_draft, self._max_tokens - 1)
        self._lens = [length for length in limits.uniform_lens or range(most + 1) if 0 < length <= most]

    def to_check(self, request_counts: Sequence[int], sizes: Sequence[int]) -> list[Trial]:
        """The shortest drafts first. `request_counts` and `sizes` are of the graphs without drafts, and with."""
        requests = self._requests
        firsts = [*requests.short[:1], *requests.long]
        alone, few = [[request] for request in firsts], [*firsts, *requests.short[1:2]][: requests.most_at_once]
        groups = [*alone, few, *(requests.short[:count] for count in request_counts if count <= len(requests.short))]
        trials = [dict.fromkeys(group, Draft()) for group in groups]
        for length in self._lens:
            if self._is_uniform or length in (*_KERNEL_EDGES, self._lens[-1]):
                trials += [dict.fromkeys(group, Draft(length)) for group in alone]
                trials += self._in_turns(few, [Draft(length, at) for at in sorted({0, length // 2, length - 1})])
                trials += [{request: Draft(length, length // 2)} for request in requests.sampled]
                trials += self._beside_a_prompt(Draft(length, (length + 1) // 2 if length > 1 else None))
        if not self._is_uniform:
            mixed = [Draft(length) for length in self._lens]
            trials += self._in_turns(requests.short[:3], mixed, beside=requests.short[3:4])
        trials += filter(None, (self.filling(size, few_requests=number % 2 == 0) for number, size in enumerate(sizes)))
        return sorted(trials, key=longest)

    def filling(self, size: int, *, few_requests: bool, wrong_at: int | None = None) -> Trial:
        """A step of that many tokens, or as nearly as uniform drafts come. Empty if there is none."""
        requests, lens = self._requests.short, self._lens
        if not lens or not 1 < size <= self._max_tokens:
            return {}
        if self._is_uniform:
            fitting = [length for length in lens if 0 < size // (1 + length) <= len(requests)]
            length = max(fitting or [0], key=lambda each: (-(size % (1 + each)), each if few_requests else -each))
            return {request: Draft(length, wrong_at) for request in requests[: size // (1 + length)]} if length else {}
        fewest = -(-size // (1 + lens[-1]))
        count = fewest if few_requests else max(fewest, min(len(requests), size // 4))
        portions = [(size + number) // count - 1 for number in range(count)] if count <= len(requests) else []
        return {
            request: Draft(portion, wrong_at if portion else None)
            for request, portion in zip(requests, portions, strict=False)
        }

    def shortest_draft(self, request: DummyRequest) -> Trial:
        """Empty if the engine takes no drafts."""
        return {request: Draft(self._lens[0], wrong_at=0)} if self._lens else {}

    def _beside_a_prompt(self, draft: Draft) -> list[Trial]:
        """The prompt is as long as the widest draft's step, which makes it the easiest to take for one."""
        requests = self._requests
        prompt_len = min(1 + requests.longest_draft, self._max_tokens - 1 - draft.length)
        if len(requests.short) < 2 or prompt_len < 1:
            return []
        return [{requests.short[0]: draft, requests.short[1]: Draft(prompt_len - 1, is_prompt=True)}]

    def _in_turns(
        self, requests: Sequence[DummyRequest], drafts: list[Draft], beside: Sequence[DummyRequest] = ()
    ) -> Iterator[Trial]:
        """Steps that have each of the drafts once, and a request without a draft on each request `beside` them."""
        while drafts:
            room = self._max_tokens - len(beside)
            trial = {requests[0]: drafts.pop()}
            for request in requests[1:]:
                if drafts and tokens(trial) + 1 + drafts[-1].length <= room:
                    trial[request] = drafts.pop()
            yield trial | {request: Draft() for request in beside if tokens(trial) <= room}
