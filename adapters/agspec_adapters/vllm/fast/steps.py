"""With async scheduling, the worker puts drafts in place of the scheduler's placeholders, and drops the unused ones.

`room` gives the most tokens that each request may draft, and `budget` the most for the whole step.
"""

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
        self._findings = findings
        self._limits = findings.limits
        self._drafts: Drafts = {}
        self._drafts_are_placeholders = True
        """If true, `_drafts` gives only lengths. The tokens are the model drafter's, if any, and are on the device."""
        self._has_drafter = drafter.depth_of(runner.speculative_config) > 0
        self._depth = 0  # The model drafter proposed this many tokens in the last step.
        self._is_timed = False  # A step is timed only if it reads no prompt.
        self._draft_share = 0.0  # In a step that reads a prompt, this fraction of the tokens is drafted.
        self._lockstep = lockstep
        if get_tp_group().rank_in_group == 0:
            link = registration.connect(runner.vllm_config, findings.setup)
            self.pipeline = Pipeline(
                link,
                steps_ahead=runner.vllm_config.max_concurrent_batches - 1,
                has_drafter=self._has_drafter,
                governor=registration.governor(link, has_drafter=self._has_drafter),
            )

    def fill(self, step: SchedulerOutput) -> SchedulerOutput:
        """Returns the step to run, with drafts in place of the scheduler's placeholders. `step` is not changed."""
        depth = self._depth
        if self._has_drafter and step.total_num_scheduled_tokens:
            self._depth = step.num_spec_tokens_to_schedule
        placeholders = step.scheduled_spec_decode_tokens
        prompt_tokens = step.total_num_scheduled_tokens - len(placeholders) - sum(map(len, placeholders.values()))
        self._is_timed = not prompt_tokens
        self._draft_share = 0.0
        budget = self._limits.budget(len(placeholders), depth, prompt_tokens)
        longest = min(self._limits.width, budget)
        room = {key: min(len(reserved), longest) for key, reserved in placeholders.items()}
        if room:
            step = own_copy(step)  # Copying before the wait for drafts costs the device nothing.

        self._choose_drafts(step, room, depth, budget)
        levelled = self._limits.levelled(self._drafts, step)
        if levelled != self._drafts:
            self._replace_drafts(levelled)
        if self._lockstep and step.total_num_scheduled_tokens:
            self._match_other_ranks(self._lockstep, room, budget)
        if room:
            self._put_drafts(step)
        return step

    def launched(self, output: Any) -> None:
        if self.pipeline and output is not None:
            read_tokens = functools.partial(_new_tokens, output)
            self.pipeline.launched(read_tokens, is_timed=self._is_timed, draft_share=self._draft_share)

    def draft_token_ids(self) -> Any:
        """Returns the step's drafts as DraftTokenIds, or None if only the model runner has their tokens."""
        if self._drafts_are_placeholders:
            return None
        return DraftTokenIds(list(self._drafts), [draft[:] for draft in self._drafts.values()])

    def close(self) -> None:
        if self.pipeline:
            registration.disconnect(self.pipeline.link)

    def _choose_drafts(self, step: SchedulerOutput, room: Mapping[str, int], depth: int, budget: int) -> None:
        """Takes the first rank's drafts. If that rank did not ask, keeps placeholders for the model drafter's."""
        drafts = self._ask(step, room, depth, budget)
        if room:
            drafts = get_tp_group().broadcast_object(drafts)
        self._drafts_are_placeholders = drafts is None
        if drafts is not None:
            self._drafts = drafts
        elif depth:
            placeholders = {key: reserved[:depth] for key, reserved in step.scheduled_spec_decode_tokens.items()}
            self._drafts = self._limits.cut(placeholders, budget)
        else:
            self._drafts = {}

    def _ask(self, step: SchedulerOutput, room: Mapping[str, int], depth: int, budget: int) -> Drafts | None:
        """Returns drafts that fit the step, or None if this rank did not wait for the sidecar or failed."""
        is_uniform = bool(self._limits.uniform_lens) and (self._is_timed or self._limits.pads_beside_prompts)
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

    def _match_other_ranks(self, lockstep: Lockstep, room: Mapping[str, int], budget: int) -> None:
        """Pads or cuts the drafts to the one length on which the data-parallel ranks agree."""
        if not (self._limits.uniform_lens and self._is_timed):
            lockstep.agree()  # Beside a prompt, no rank replays a full graph anyway.
            return
        drafts = self._drafts
        wanted_len, longest_len = self._limits.uniform_range(drafts, room, budget)
        length = lockstep.agree(wanted_len, longest_len)
        if all(len(drafts.get(key, ())) == length for key in room):
            return
        if self._drafts_are_placeholders:  # Padding needs the model drafter's tokens, which are still on the device.
            drafts = self._proposals(room, max(map(len, drafts.values()), default=0))
            self._drafts_are_placeholders = False
        self._replace_drafts(padded(drafts, {}, room, length))

    def _replace_drafts(self, drafts: Drafts) -> None:
        self._drafts = drafts
        if self.pipeline and not self._drafts_are_placeholders:
            self.pipeline.reshaped(drafts)

    def _put_drafts(self, step: SchedulerOutput) -> None:
        put_drafts(step, self._drafts)
        if not self._is_timed:
            self._draft_share = sum(map(len, self._drafts.values())) / step.total_num_scheduled_tokens
        if self._drafts and not self._drafts_are_placeholders and self._findings.needs_exact_counts:
            step.scheduled_cached_reqs = self._with_exact_counts(step.scheduled_cached_reqs)

    def _proposals(self, room: Mapping[str, int], depth: int) -> Drafts:
        """Returns the model drafter's tokens for each request. Reading them waits for the device."""
        if not depth:
            return {}
        states = self._runner.req_states
        all_rows = states.draft_tokens[:, :depth].cpu().numpy()
        rows = all_rows[[states.req_id_to_index[key] for key in room]].tolist()
        return {
            key: list(itertools.takewhile(lambda token: token >= 0, row[:max_len]))
            for (key, max_len), row in zip(room.items(), rows, strict=True)
        }

    def _with_exact_counts(self, cached: Any) -> Any:
        """Returns a copy of the CachedRequestData with the device's counts of computed tokens.

        The scheduler's counts assume that all the last step's room was filled and accepted. That step has ended by now,
        but reading the counts still takes time that the device waits for.
        """
        states = self._runner.req_states
        cached = copy.copy(cached)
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
    """Yields each request's id and new tokens, without `get_output`, which only the executor may call, once."""
    output = versions.sampled_output(output)
    output.copy_event.synchronize()
    counts = output.num_sampled_tokens_np.tolist()
    rows = output.sampled_token_ids[:, : max(counts, default=0)].tolist()
    for key, tokens, count in zip(output.model_runner_output.req_ids, rows, counts, strict=True):
        yield key, tokens[:count]
