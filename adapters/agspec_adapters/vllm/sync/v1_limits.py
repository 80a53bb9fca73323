"""Says which requests the V1 model runner would verify wrongly, so that they get shorter drafts or none."""

import sys
from typing import Any

from agspec_adapters.vllm.protocols import Request


def needs_plain_steps(params: Any) -> bool:
    """Returns whether the V1 verifier would ignore an option or draw other random numbers. V2 honours all options."""
    is_seeded = params.seed is not None and params.temperature > 0
    return bool(is_seeded or params.logit_bias or params.min_p)


def longest_draft(request: Request) -> int:
    """Returns the most tokens to draft, which stops short of `min_tokens`. Until that many are written, the V1
    verifier bans stop tokens after a draft, even after a draft that goes past `min_tokens`.
    """
    params = request.sampling_params
    if needs_plain_steps(params):
        return 0
    missing_tokens: int = params.min_tokens - request.num_output_tokens
    return missing_tokens - 1 if missing_tokens > 0 else sys.maxsize


def needs_plain_batches(params: Any) -> bool:
    """Returns whether the request has `logprob_token_ids`, which the V1 verifier drops even if only other requests have
    drafts.
    """
    return bool(getattr(params, "logprob_token_ids", None))
