"""Has vLLM accept the request options that it refuses beside speculation, such as `logit_bias` and beam search.

The plugin either honours such an option or gives that request no drafts, so the refusal would only break a run.

Replaces:
    vllm.sampling_params:SamplingParams.verify
    vllm.sampling_params:BeamSearchParams.configure_logprobs
Test: tests/e2e/test_options.py::test_the_response_is_plain_vllms
Needless with: a way for a speculative method to say which sampling options it supports.
"""

import copy
import functools
from typing import Any

from agspec_adapters.vllm.setup.flags import is_ours


@functools.cache
def accept_all() -> None:
    """Has vLLM validate an AgSpec engine's requests as it would without speculation. Other engines are not affected."""
    from vllm import sampling_params

    verify = sampling_params.SamplingParams.verify

    @functools.wraps(verify)
    def verify_as_plain(params: Any, model_config: Any, speculative_config: Any, *args: Any, **kwargs: Any) -> Any:
        if is_ours(speculative_config):
            speculative_config = None
        return verify(params, model_config, speculative_config, *args, **kwargs)

    sampling_params.SamplingParams.verify = verify_as_plain
    if configure := getattr(sampling_params.BeamSearchParams, "configure_logprobs", None):

        @functools.wraps(configure)
        def configure_as_plain(beam: Any, sampling_params: Any, config: Any) -> Any:
            """Each step of a beam search is a request for one token, so it has no draft."""
            return configure(beam, sampling_params, without_speculation(config))

        sampling_params.BeamSearchParams.configure_logprobs = configure_as_plain


def without_speculation(config: Any) -> Any:
    """Returns a copy of an AgSpec engine's VllmConfig that has no speculation, and any other config as it is."""
    if is_ours(config.speculative_config):
        config = copy.copy(config)
        config.speculative_config = None
    return config
