"""The worker's side of the fast mode: puts drafts into the room that the scheduler left, and drops the rest."""

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from vllm.distributed.parallel_state import get_tp_group
from vllm.v1.outputs import DraftTokenIds

from agspec_adapters.engine.pipeline import Pipeline
from agspec_adapters.vllm import versions
from agspec_adapters.vllm.draft_limits import Drafts, own_copy, padded, put_drafts
from agspec_adapters.vllm.patches.lockstep import Lockstep
from agspec_adapters.vllm.protocols import SchedulerOutput
from agspec_adapters.vllm.setup import drafter, registration
from agspec_adapters.vllm.worker.start_up import Findings


class FastSteps:
    """With tensor parallelism the first rank asks the sidecar, and all ranks run what it got."""

    def __init__(self, runner: Any, findings: Findings, lockstep: Lockstep | None) -> None:
        self.pipeline: Pipeline | None = None
        self._runner = runner
        self._findings, self._limits = findings, findings.limits
        self._drafts: Drafts | None = None  # None: the model drafter's, if any, as they are on the device.
        self._has_drafter = drafter.depth_of(runner.speculative_config) > 0
        self._depth = 0  # To which it drafted in the last step.
        self._is_timed = False
        self._draft_share = 0.0
        self._lockstep = lockstep
        if get_tp_group().rank_in_group == 0:
            link = registration.connect(runner.vllm_config, findings.setup)
            self.pipeline = Pipeline(
                link,
                steps_ahead=runner.vllm_config.max_concurrent_batches - 1,
                has_drafter=self._has_drafter,
                governor=registration.governor(link, has_drafter=self._has_drafter),
            )

    def fill(self, step: SchedulerOutput) -> Any:
        """Returns the SchedulerOutput to run."""
        limits, fillers = self._limits, step.scheduled_spec_decode_tokens
        depth = self._depth
        if self._has_drafter and step.total_num_scheduled_tokens:
            self._depth = step.num_spec_tokens_to_schedule
        prompt_tokens = step.total_num_scheduled_tokens - len(fillers) - sum(map(len, fillers.values()))
        budget = limits.budget(len(fillers), depth, prompt_tokens)
        most = min(limits.width, budget)
        room = {key: min(len(each), most) for key, each in fillers.items()}
        self._is_timed = not prompt_tokens
        is_uniform = bool(limits.uniform_lens) and (self._is_timed or limits.pads_beside_prompts)

        step = own_copy(step) if room else step  # This comes before the wait, where it costs the device nothing.
        self._drafts = self._ask(step, room, depth, budget, is_uniform)
        if room:
            self._drafts = get_tp_group().broadcast_object(self._drafts)
        drafts = self._drafts
        if drafts is None:
            drafts = limits.cut({key: each[:depth] for key, each in fillers.items()}, budget) if depth else {}
        if (level := limits.levelled(drafts, step)) != drafts:
            drafts = level
            self._reshaped(None if self._drafts is None else drafts)
        if self._lockstep and step.total_num_scheduled_tokens:
            drafts = self._as_on_other_ranks(self._lockstep, drafts, room, budget)
        self._draft_share = 0.0
        if not room:
            return step
        put_drafts(step, drafts)
        if not self._is_timed:
            self._draft_share = sum(map(len, drafts.values())) / step.total_num_scheduled_tokens
        if self._drafts and self._findings.needs_exact_counts:
            step.scheduled_cached_reqs = self._with_exact_counts(step.scheduled_cached_reqs)
        return step

    def launched(self, output: Any) -> None:
        if self.pipeline and output is not None:
            read_tokens = functools.partial(_new_tokens, output)
            self.pipeline.launched(read_tokens, is_timed=self._is_timed, draft_share=self._draft_share)

    def draft_token_ids(self) -> Any:
        """None: the runner has them."""
        if self._drafts is None:
            return None
        return DraftTokenIds(list(self._drafts), [draft[:] for draft in self._drafts.values()])

    def close(self) -> None:
        if self.pipeline:
            registration.disconnect(self.pipeline.link)

    def _ask(
        self, step: SchedulerOutput, room: Mapping[str, int], depth: int, budget: int, is_uniform: bool
    ) -> Drafts | None:
        if not (self.pipeline and self._findings.retrieves):
            return None
        try:
            self._follow_requests(self.pipeline, step)
            if not step.total_num_scheduled_tokens:
                self.pipeline.drain()
            proposals = functools.cache(functools.partial(self._proposals, room, depth))
            asked = self.pipeline.drafts(room, proposals, budget=budget)
            if asked is None:
                return None
            drafts = self._limits.fit(asked, room, budget, is_uniform=is_uniform, proposals=proposals())
            if drafts is not asked:
                self.pipeline.reshaped(drafts)
            return drafts
        except Exception as error:
            self.pipeline.link.failures.add("step not drafted", error)
            return None

    def _as_on_other_ranks(self, lockstep: Lockstep, drafts: Drafts, room: Mapping[str, int], budget: int) -> Drafts:
        if not (self._limits.uniform_lens and self._is_timed):
            lockstep.agree()  # Beside a prompt, no rank replays a full graph anyway.
            return drafts
        length = lockstep.agree(*self._limits.uniform_range(drafts, room, budget))
        if all(len(drafts.get(key, ())) == length for key in room):
            return drafts
        if self._drafts is None:  # The model drafter's are only on the device so far.
            drafts = self._proposals(room, max(map(len, drafts.values()), default=0))
        drafts = padded(drafts, {}, room, length)
        self._reshaped(drafts)
        return drafts

    def _reshaped(self, drafts: Drafts | None) -> None:
        self._drafts = drafts
        if self.pipeline and drafts is not None:
            self.pipeline.reshaped(drafts)

    def _proposals(self, room: Mapping[str, int], depth: int) -> Drafts:
        if not depth:
            return {}
        states = self._runner.req_states
        rows = states.draft_tokens[:, :depth].cpu().numpy()[[states.req_id_to_index[key] for key in room]].tolist()
        return {
            key: list(itertools.takewhile(lambda token: token >= 0, row[:fillers]))
            for (key, fillers), row in zip(room.items(), rows, strict=True)
        }

    def _with_exact_counts(self, cached: Any) -> Any:
        """The scheduler's counts assume that all the last step's room was filled and accepted.

        That step has ended by now. Reading them still takes time that the device waits for.
        """
        states, cached = self._runner.req_states, copy.copy(cached)
        exact = states.num_computed_tokens.gpu.tolist()
        cached.num_computed_tokens = [
            min(assumed, exact[states.req_id_to_index[key]])
            for key, assumed in zip(cached.req_ids, cached.num_computed_tokens, strict=True)
        ]
        return cached

    def _follow_requests(self, pipeline: Pipeline, step: SchedulerOutput) -> None:
        pipeline.remove(step.finished_req_ids)
        for request in step.scheduled_new_reqs:
            if tags := registration.tags_of(request):
                params = request.sampling_params
                stop_tokens = {params.eos_token_id, *(params.stop_token_ids or ())}
                max_len = min(request.prompt_len + params.max_tokens, self._runner.max_model_len)
                pipeline.add(request.req_id, tags, request.prefill_token_ids, stop_tokens, max_len)


def _new_tokens(output: Any) -> Iterator[tuple[str, list[int]]]:
    """Reads an AsyncOutput's arrays. Its `get_output` is the executor's to call, once."""
    output = versions.sampled_output(output)
    output.copy_event.synchronize()
    counts = output.num_sampled_tokens_np.tolist()
    rows = output.sampled_token_ids[:, : max(counts, default=0)].tolist()
    for key, tokens, count in zip(output.model_runner_output.req_ids, rows, counts, strict=True):
        yield key, tokens[:count]
