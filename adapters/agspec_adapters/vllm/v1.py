"""The stub that makes the V1 model runner verify drafts. The scheduler supplies them."""

from typing import Any

from agspec_adapters.vllm.setup.registration import check_engine
from agspec_adapters.vllm.sync import v1_runner

__all__ = ["Proposer"]


class Proposer:
    def __init__(self, vllm_config: Any) -> None:
        check_engine(vllm_config)
        v1_runner.skip_verifier_without_drafts()
        v1_runner.keep_logits_processors()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """The CPU runner calls this on every proposer."""

    def propose(self, sampled: list[list[int]], *args: Any, **kwargs: Any) -> list[list[int]]:
        return [[] for _ in sampled]
