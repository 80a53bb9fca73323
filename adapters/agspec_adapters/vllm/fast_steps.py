"""The worker's side of the fast mode: puts drafts into the room that the scheduler left, and drops the rest."""

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from vllm.distributed.parallel_state import get_tp_group
from vllm.v1.outputs import DraftTokenIds

from agspec_adapters.engine.pipeline import Pipeline
from agspec_adapters.vllm import drafter, registration
from agspec_adapters.vllm.graphs import Graphs


class FastSteps:
    """With tensor parallelism the first rank asks the sidecar, and all ranks run what it got."""

    def __init__(self, runner: Any, graphs: Graphs) -> None:
        self.pipeline: Pipeline | None = None
        self._runner = runner
        self._drafts: dict[str, list[int]] | None = None  # None: the model drafter's, if any, as they are.
        self._has_drafter = drafter.depth_of(runner.speculative_config) > 0
        self._depth = 0  # To which it drafted in the last step.
        self._is_timed = False
        self._needs_exact_counts = graphs.plan.kind != "ragged"  # Reading them takes time that the device waits for.
        # It would take the drafts' lengths to be known only on the device, and so refuse large steps.
        runner.rejection_sampler.enable_adaptive_verification = False
        if get_tp_group().rank_in_group == 0:
            self.pipeline = Pipeline(
                registration.connect(runner.vllm_config, graphs.describe()),
                steps_ahead=runner.vllm_config.max_concurrent_batches - 1,
                uniform_lens=graphs.plan.uniform_lens,
                has_drafter=self._has_drafter,
            )

    def fill(self, step: Any) -> Any:
        """Returns the SchedulerOutput to run. The scheduler may still hold `step`, so that stays as it is."""
        room = {key: len(fillers) for key, fillers in step.scheduled_spec_decode_tokens.items()}
        depth, self._drafts = self._depth, None
        if self._has_drafter and step.total_num_scheduled_tokens:
            self._depth = step.num_spec_tokens_to_schedule
        if self.pipeline:
            try:
                self._follow_requests(self.pipeline, step)
                proposals = functools.partial(self._proposals, room, depth)
                self._drafts = self.pipeline.drafts(room, proposals, is_idle=not step.total_num_scheduled_tokens)
            except Exception as error:
                self.pipeline.link.failures.add("step not drafted", error)
        self._is_timed = step.total_num_scheduled_tokens == len(room) + sum(room.values())
        if not room:
            return step
        self._drafts = get_tp_group().broadcast_object(self._drafts)
        if self._drafts is None:
            on_device = step.scheduled_spec_decode_tokens.items() if depth else ()
            return _shrunk(step, room, {key: fillers[:depth] for key, fillers in on_device})
        step = _shrunk(step, room, self._drafts)
        if self._drafts and self._needs_exact_counts:
            step.scheduled_cached_reqs = self._with_exact_counts(step.scheduled_cached_reqs)
        return step

    def launched(self, output: Any) -> None:
        if self.pipeline and hasattr(output, "copy_event"):
            self.pipeline.launched(functools.partial(_new_tokens, output), is_timed=self._is_timed)

    def draft_token_ids(self) -> Any:
        """None: the runner has them."""
        if self._drafts is None:
            return None
        return DraftTokenIds(list(self._drafts), [draft[:] for draft in self._drafts.values()])

    def close(self) -> None:
        if self.pipeline:
            registration.disconnect(self.pipeline.link)

    def _proposals(self, room: Mapping[str, int], depth: int) -> dict[str, list[int]]:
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

        A back end that runs drafts as it does prompts takes them to be exact. The last step has ended by now.
        """
        states, cached = self._runner.req_states, copy.copy(cached)
        exact = states.num_computed_tokens.gpu.tolist()
        cached.num_computed_tokens = [
            min(assumed, exact[states.req_id_to_index[key]])
            for key, assumed in zip(cached.req_ids, cached.num_computed_tokens, strict=True)
        ]
        return cached

    def _follow_requests(self, pipeline: Pipeline, step: Any) -> None:
        pipeline.remove(step.finished_req_ids)
        for request in step.scheduled_new_reqs:
            if tags := registration.tags_of(request):
                params = request.sampling_params
                stop_tokens = {params.eos_token_id, *(params.stop_token_ids or ())}
                max_len = min(request.prompt_len + params.max_tokens, self._runner.max_model_len)
                pipeline.add(request.req_id, tags, request.prefill_token_ids, stop_tokens, max_len)


def _new_tokens(output: Any) -> Iterator[tuple[str, list[int]]]:
    """Reads an AsyncOutput's arrays. Its `get_output` is the executor's to call, once."""
    output.copy_event.synchronize()
    counts = output.num_sampled_tokens_np.tolist()
    rows = output.sampled_token_ids[:, : max(counts, default=0)].tolist()
    for key, tokens, count in zip(output.model_runner_output.req_ids, rows, counts, strict=True):
        yield key, tokens[:count]


def _shrunk(step: Any, room: Mapping[str, int], drafts: dict[str, list[int]]) -> Any:
    step = copy.copy(step)
    step.scheduled_spec_decode_tokens = drafts
    step.num_scheduled_tokens = counts = dict(step.num_scheduled_tokens)
    for key, fillers in room.items():
        counts[key] -= fillers - len(drafts.get(key, ()))
    step.total_num_scheduled_tokens = sum(counts.values())
    return step
