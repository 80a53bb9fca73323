"""Before a worker serves, a self-check compares steps that have drafts with plain decoding.

On a fault the worker steps down: it gives up CUDA graphs, width (the longest draft) or retrieval (AgSpec's drafting).
"""

import os
import time
from dataclasses import dataclass
from typing import Any

import vllm
from torch import Tensor
from vllm import envs
from vllm.distributed.parallel_state import get_world_group
from vllm.logger import init_logger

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
from agspec_adapters.vllm.worker.ranks import holds_on_all_ranks
from agspec_adapters.vllm.worker.self_check import dummy_requests, timing
from agspec_adapters.vllm.worker.self_check.checker import Checker, SelfCheckError
from agspec_adapters.vllm.worker.self_check.dummy_runner import DummyRunner
from agspec_proto.setups import NO_RETRIEVAL
from agspec_proto.v1.engine_pb2 import EngineSetup

logger = init_logger("vllm.agspec")

_GIVEN_UP = {
    Level.UNDRAFTED: "no full graphs for drafts",
    Level.PIECEWISE: "no full graphs",
    Level.NONE: "no graphs",
}


@dataclass(frozen=True)
class Findings:
    """What a worker may do while it serves, as its start-up found."""

    limits: DraftLimits
    retrieves: bool
    needs_exact_counts: bool  # The attention back end needs each context's exact length on the host.
    setup: EngineSetup  # The sidecar shows this report in `agspec status`.


class StartUp:
    """Make this before the cache exists. Then call `limits`, `note_cache` and, once graphs are captured, `finish`."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._runner = worker.model_runner
        self._settings = plugin_settings()
        # The depth is the number of tokens that the user's model drafter proposes, or 0 without one.
        self._depth = drafter.depth_of(self._runner.speculative_config)
        self._narrow_width = max(MIN_WIDTH, self._depth)

        step_down = self._settings.step_down
        self._retrieves = step_down != "retrieval"
        self.width: int = self._runner.num_speculative_steps
        if step_down == "width":
            self.width = min(self.width, self._narrow_width)
        elif step_down == "retrieval":
            self.width = min(self.width, self._depth)
        self._width_reason = "stepped down"
        cause = os.environ.get(STEP_DOWN_VARIABLE, "")
        if step_down and not cause:
            cause = "the setting `step-down`"
        self._causes = [cause] if cause else []
        self._given_up = ["no single state"] if SINGLE_STATE in cause else []

        self._has_single_state = recurrent.uses_single_state(worker.vllm_config) and self._keep_single_state()
        short_width = recurrent.FUSED_WIDTH if self._has_single_state else None
        self.graphs = Graphs(self._runner, Level.UNDRAFTED if step_down else Level.ALL, short_width)
        self._blocks: list[Tensor] = []

    def limits(self) -> DraftLimits:
        """Returns the limits on drafts, which are known only once attention is set up."""
        longest = max(self.graphs.longest_decoded_draft, self._depth)
        if longest < self.width:
            self.width = longest
            self._width_reason = "this MLA back end would run a longer draft as a prompt"
        return self.graphs.limits(self.width)

    def note_cache(self) -> None:
        """Keeps views of the cache by block. An extensible cache divides into blocks only before its final resize."""
        count = self._runner.kv_cache_config.num_blocks
        self._blocks = [each.unflatten(0, (count, -1)) for each in self._runner.kv_caches if len(each) % count == 0]

    def finish(self) -> Findings:
        """Runs the self-check if it is on, and returns what the worker may do from then on."""
        graphs = self.graphs
        setup = EngineSetup(self_check="off")
        if graphs.capture_error:
            self._causes.append(f"capturing raised {graphs.capture_error}")
        if not self._settings.self_check:
            self._give_up_if_untested("the self-check is off")
        elif not envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:  # A rank that joins a running engine cannot step by itself.
            self._check_or_give_up(setup)
        limits = graphs.limits(self.width)
        self._retrieves = self._retrieves and self.width > 0
        setup.graphs = graphs.plan.kind
        setup.graphs_reason = graphs.plan.reason
        setup.graph_sizes.extend(graphs.draft_sizes())
        setup.uniform_lens.extend(limits.uniform_lens)
        if self.width < self._runner.num_speculative_steps:
            setup.width = self.width
            setup.width_reason = self._width_reason
        if self._causes:
            given_up = [_GIVEN_UP[graphs.level]] if graphs.level in _GIVEN_UP else []
            given_up += self._given_up
            if not self._retrieves:
                given_up.append(NO_RETRIEVAL)
            elif setup.width_reason or self._settings.step_down == "width":
                given_up.append(f"width {self.width}")
            setup.stepped_down = f"{' and '.join(given_up)}, because of {'; and '.join(self._causes)}"
        self._blocks = []
        return Findings(limits, self._retrieves, graphs.needs_exact_counts, setup)

    @noted(f"setting up {SINGLE_STATE}")
    def _keep_single_state(self) -> bool:
        """Returns whether the GDN layers now keep a single state for each request.

        On a fault they keep one for each token of a short draft, since a running engine cannot switch to ReplaySSM.
        """
        from agspec_adapters.vllm.patches.single_state import check, layout

        layers = layout.gdn_layers(self._runner)
        if not layers:
            return False
        fault = check.fault(layers, layout.table_columns(self.width)) if self._settings.self_check else ""
        if holds_on_all_ranks(not fault):
            layout.Layout(self._runner, layers)
            return True
        cause = f"the self-check of {SINGLE_STATE}: {fault or 'another rank found a fault'}"
        start_again_if_possible(cause)
        self.width = min(self.width, self._narrow_width)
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
        if not self._retrieves:
            return
        if reason := coverage.reason_not_to_draft(self._worker.vllm_config, why_unchecked):
            self._give_up_retrieval(reason)

    def _give_up_retrieval(self, cause: str) -> None:
        self._retrieves = False
        self.width = min(self.width, self._depth)
        self.graphs.use(max(self.graphs.level, Level.UNDRAFTED))
        self._causes.append(cause)

    def _check(self, setup: EngineSetup) -> None:
        started = time.perf_counter()
        requests = dummy_requests.lay_out(self._runner)
        blocks = [each[: requests.used_blocks] for each in self._blocks]
        dummy_runner = DummyRunner(self._worker, requests.all, blocks, exact_counts=self.graphs.needs_exact_counts)
        with dummy_runner.running():
            checker = Checker(self._runner, self.graphs, dummy_runner, requests)
            found = checker.step_down_until_right(self.width, self._narrow_width)
            if found.width < self.width:
                if self._has_single_state:
                    start_again_if_possible(f"the self-check, with {SINGLE_STATE}: {found.fault}")
                self.width = found.width
                self._width_reason = "stepped down"
            if found.fault:
                self._causes.append(f"the self-check: {found.fault}")
            if not holds_on_all_ranks(not found.has_broken_drafter):
                self.graphs.drop_drafters()
                self._given_up.append("no graphs for the model drafter")
                same = f"{found.same_proposals} of {found.proposals}"
                self._causes.append(f"the self-check: only {same} proposed tokens were those without graphs")
            trials = checker.trials(self.width)
            setup.timings.extend(timing.time_steps(dummy_runner, requests, trials, checker.draft_sizes()))
            wait_cost = timing.wait_cost(dummy_runner, requests)
        if requests.misses_sparse_attention:
            self._give_up_if_untested("the cache is too small for the self-check to reach their sparse attention")
        verdict = "failed at first" if found.fault else "passed"
        if not checker.reference.is_conclusive:
            verdict = "inconclusive, as rounding is nearly as large as a fault"
        setup.self_check = (
            f"{verdict} ({dummy_runner.steps} steps in "
            f"{time.perf_counter() - started:.1f} s; {found.full_steps} of {found.steps} trials in full graphs; "
            f"a wait costs {wait_cost:.0%} of a step)"
        )
