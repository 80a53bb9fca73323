"""Defines the speculative method `agspec`. Every process of an engine loads this, so it imports no worker code."""

import contextlib
import functools
from typing import Any

from vllm.config import speculative
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from agspec_adapters.vllm.patches import request_options
from agspec_adapters.vllm.setup import drafter

_SPECULATOR = "agspec_adapters.vllm.v2.Speculator"


class Config(SpeculatorConfig):
    speculator_class = _SPECULATOR
    # The model drafter's own method checks these options.
    supported_options = frozenset(speculative._METHOD_SPECIFIC_OPTIONS)

    def __new__(cls, spec_config: Any) -> Any:
        """Returns a subclass of the model drafter's config if the user has one, such as EAGLE, beside AgSpec."""
        with contextlib.suppress(ImportError, AttributeError):  # `vllm_names` reports what a new release has moved.
            request_options.accept_all()
        if own := drafter.own_config(spec_config):
            own_class: Any = type(own.speculator_config)
            return _widened(own_class)(own, spec_config.num_speculative_tokens)
        return super().__new__(cls)

    @classmethod
    def configure(cls, spec: Any) -> None:
        given = (spec.speculator_options or {}).get(drafter.OPTION)
        if not given:
            return super().configure(spec)  # type: ignore[no-any-return]
        drafter.check(given)
        own = speculative.SpeculativeConfig(
            **given, target_model_config=spec.target_model_config, target_parallel_config=spec.target_parallel_config
        )
        ours = {
            "num_speculative_tokens": max(spec.num_speculative_tokens or 0, own.num_speculative_tokens),
            "custom_method": spec.custom_method,
            "speculator_options": {drafter.OPTION: given},
        }
        # The sidecar sizes the drafts, so the model drafter's adaptive verification is switched off.
        own_fields = {name: getattr(own, name) for name in ours} | {"enable_adaptive_verification": False}
        ours["speculator_options"][drafter.OWN_FIELDS] = own_fields
        vars(spec).update(vars(own) | ours)


@functools.cache
def _widened(own_class: Any) -> Any:
    """Returns a subclass of a model drafter's SpeculatorConfig that has vLLM schedule AgSpec's longest draft."""

    class Widened(own_class):
        speculator_class = _SPECULATOR

        def __init__(self, own: Any, width: int) -> None:
            super().__init__(own)
            self._width = width

        @property
        def num_scheduled_spec_tokens(self) -> int:
            return self._width

    return Widened
