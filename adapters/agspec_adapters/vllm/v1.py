"""This stub drafter makes the V1 model runner verify drafts, which the scheduler supplies."""

from typing import Any

from agspec_adapters.vllm.patches import v1_runner
from agspec_adapters.vllm.setup import coverage
from agspec_adapters.vllm.setup.registration import check_engine
from agspec_adapters.vllm.sync import handover
from agspec_proto.setups import NO_RETRIEVAL
from agspec_proto.v1.engine_pb2 import EngineSetup

__all__ = ["Proposer"]


class Proposer:
    def __init__(self, vllm_config: Any) -> None:
        self._config = vllm_config
        check_engine(vllm_config)
        v1_runner.skip_verifier_without_drafts()
        v1_runner.keep_logits_processors()
        v1_runner.keep_seeds_through_chunks()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """The runner calls this once the layers exist. If any is untested, the scheduler is told not to draft."""
        if reason := coverage.reason_not_to_draft(self._config, "the self-check needs vLLM 0.35 or later"):
            found = EngineSetup(width_reason="stepped down", stepped_down=f"{NO_RETRIEVAL}, because of {reason}")
            handover.leave_for_scheduler(self._config, found)

    def propose(self, sampled: list[list[int]], *args: Any, **kwargs: Any) -> list[list[int]]:
        return [[] for _ in sampled]
