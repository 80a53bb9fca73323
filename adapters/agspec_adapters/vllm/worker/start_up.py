"""What a worker does between loading its model and serving: it checks itself, and gives up what does not work."""

import os
import time
from dataclasses import dataclass
from typing import Any

import vllm
from vllm import envs
from vllm.distributed.parallel_state import get_world_group
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import _min_across_ranks

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.crash_notes import (
    SINGLE_STATE,
    STEP_DOWN_VARIABLE,
    StartAgainError,
    noted,
    start_again_if_possible,
)
from agspec_adapters.vllm.draft_limits import DraftLimits
from agspec_adapters.vllm.patches.graphs import Graphs, Level
from agspec_adapters.vllm.settings import UnsupportedSetupError, plugin_settings
from agspec_adapters.vllm.setup import coverage, drafter, recurrent
from agspec_adapters.vllm.setup.width import MIN_WIDTH
from agspec_adapters.vllm.worker.self_check import dummy_requests, timing
from agspec_adapters.vllm.worker.self_check.checker import Checker, SelfCheckError
from agspec_adapters.vllm.worker.self_check.dummy_runner import DummyRunner
from agspec_proto.v1.engine_pb2 import EngineSetup

logger = init_logger("vllm.agspec")

_GIVEN_UP = {
    Level.UNDRAFTED: "no full graphs for drafts",
    Level.PIECEWISE: "no full graphs",
    Level.NONE: "no graphs",
}


@dataclass(frozen=True)
class Findings:
    limits: DraftLimits
    retrieves: bool
    needs_exact_counts: bool
    setup: EngineSetup


class StartUp:
    def __init__(self, worker: Any) -> None:
        self._worker, self._runner = worker, worker.model_runner
        self._settings = plugin_settings()
        step_down, depth = self._settings.step_down, drafter.depth_of(self._runner.speculative_config)
        self._retrieves, self._depth, self._width_reason = step_down != "retrieval", depth, "stepped down"
        limit = {"width": max(MIN_WIDTH, depth), "retrieval": depth}.get(
            step_down or "", self._runner.num_speculative_steps
        )
        self.width: int = min(self._runner.num_speculative_steps, limit)
        cause = os.environ.get(STEP_DOWN_VARIABLE) or (step_down and "the setting `step-down`")
        self._causes = [cause] if cause else []
        self._given_up = ["no single state"] if SINGLE_STATE in (cause or "") else []
        self._has_single_state = recurrent.uses_single_state(worker.vllm_config) and self._keep_single_state()
        short_width = recurrent.FUSED_WIDTH if self._has_single_state else None
        self.graphs = Graphs(self._runner, Level.UNDRAFTED if step_down else Level.ALL, short_width)
        self._blocks: list[Any] = []

    def limits(self) -> DraftLimits:
        """Call it once attention is set up."""
        if (most := max(self.graphs.longest_decoded_draft, self._depth)) < self.width:
            self.width, self._width_reason = most, "this MLA back end would run a longer draft as a prompt"
        return self.graphs.limits(self.width)

    def note_cache(self) -> None:
        """Call it before an extensible cache gets its final size, while its views still divide into its blocks."""
        count = self._runner.kv_cache_config.num_blocks
        self._blocks = [each.unflatten(0, (count, -1)) for each in self._runner.kv_caches if len(each) % count == 0]

    def finish(self) -> Findings:
        graphs, setup = self.graphs, EngineSetup(self_check="off")
        if graphs.capture_error:
            self._causes.append(f"capturing raised {graphs.capture_error}")
        # Ranks that join a running engine cannot step without the others.
        if self._settings.self_check and not envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:
            self._check_or_give_up(setup)
        elif not self._settings.self_check:
            self._give_up_if_untested("the self-check is off")
        limits, self._retrieves = graphs.limits(self.width), self._retrieves and self.width > 0
        setup.graphs, setup.graphs_reason = graphs.plan.kind, graphs.plan.reason
        setup.graph_sizes.extend(graphs.draft_sizes())
        setup.uniform_lens.extend(limits.uniform_lens)
        if self.width < self._runner.num_speculative_steps:
            setup.width, setup.width_reason = self.width, self._width_reason
        if self._causes:
            is_narrow = setup.width_reason or self._settings.step_down == "width"
            given_up = [
                _GIVEN_UP.get(graphs.level),
                *self._given_up,
                "no retrieval" if not self._retrieves else f"width {self.width}" if is_narrow else None,
            ]
            setup.stepped_down = f"{' and '.join(filter(None, given_up))}, because of {'; and '.join(self._causes)}"
        self._blocks = []
        return Findings(limits, self._retrieves, graphs.needs_exact_counts, setup)

    @noted(f"setting up {SINGLE_STATE}")
    def _keep_single_state(self) -> bool:
        """Or else a few, as the engine can have ReplaySSM only from its start."""
        from agspec_adapters.vllm.patches.single_state import check, layout

        if not (layers := layout.gdn_layers(self._runner)):
            return False
        fault = check.fault(layers, layout.table_columns(self.width)) if self._settings.self_check else ""
        if _min_across_ranks(not fault):
            layout.Layout(self._runner, layers)
            return True
        cause = f"the self-check of {SINGLE_STATE}: {fault or 'another rank found a fault'}"
        start_again_if_possible(cause)
        self.width = min(self.width, max(MIN_WIDTH, self._depth))
        self._causes.append(cause)
        self._given_up.append("no single state")
        layout.Layout(self._runner, layers, spare_states=self.width)
        return False

    def _check_or_give_up(self, setup: EngineSetup) -> None:
        try:
            self._check(setup)
        except (SelfCheckError, StartAgainError):
            raise
        except Exception as error:
            is_foreseen = isinstance(error, dummy_requests.CannotCheckError)
            if versions.is_newer(vllm.__version__) and not is_foreseen:
                raise UnsupportedSetupError(
                    f"AgSpec's self-check cannot run on vLLM {vllm.__version__}: {error!r}. {versions.INSTALL_ADVICE}"
                ) from error
            if get_world_group().world_size > 1 and not is_foreseen:
                raise  # Other ranks may be waiting in a collective.
            logger.exception("AgSpec: the self-check could not run")
            setup.self_check = "could not run"
            self._give_up_if_untested(f"the self-check could not run ({error})")
            self._give_up_retrieval(f"a self-check that could not run ({error}); AGSPEC_SELF_CHECK=0 skips it")

    def _give_up_if_untested(self, why_unchecked: str) -> None:
        if self._retrieves and (reason := coverage.reason_not_to_draft(self._worker.vllm_config, why_unchecked)):
            self._give_up_retrieval(reason)

    def _give_up_retrieval(self, cause: str) -> None:
        self._retrieves = False
        self.width = min(self.width, self._depth)
        self.graphs.use(max(self.graphs.level, Level.UNDRAFTED))
        self._causes.append(cause)

    def _check(self, setup: EngineSetup) -> None:
        started, laid_out = time.perf_counter(), dummy_requests.lay_out(self._runner)
        blocks = [each[: laid_out.used_blocks] for each in self._blocks]
        dummy_runner = DummyRunner(self._worker, laid_out.all, blocks, exact_counts=self.graphs.needs_exact_counts)
        with dummy_runner.running():
            checker = Checker(self._runner, self.graphs, dummy_runner, laid_out)
            found = checker.step_down_until_right(self.width, max(MIN_WIDTH, self._depth))
            if found.width < self.width:
                if self._has_single_state:
                    start_again_if_possible(f"the self-check, with {SINGLE_STATE}: {found.fault}")
                self.width, self._width_reason = found.width, "stepped down"
            if found.fault:
                self._causes.append(f"the self-check: {found.fault}")
            if not _min_across_ranks(not found.has_broken_drafter):
                self.graphs.drop_drafters()
                self._given_up.append("no graphs for the model drafter")
                same = f"{found.same_proposals} of {found.proposals}"
                self._causes.append(f"the self-check: only {same} proposed tokens were those without graphs")
            setup.timings.extend(timing.time_steps(dummy_runner, laid_out, *checker.trials(self.width)))
            wait_cost = timing.wait_cost(dummy_runner, laid_out)
        if laid_out.misses_sparse_attention:
            self._give_up_if_untested("the cache is too small for the self-check to reach their sparse attention")
        verdict = "failed at first" if found.fault else "passed"
        if not checker.reference.is_conclusive:
            verdict = "inconclusive, as rounding is nearly as large as a fault"
        setup.self_check = (
            f"{verdict} ({dummy_runner.steps} steps in "
            f"{time.perf_counter() - started:.1f} s; {found.full_steps} of {found.steps} trials in full graphs; "
            f"a wait costs {wait_cost:.0%} of a step)"
        )
