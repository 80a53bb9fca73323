"""Describes the parts of vLLM's objects that the plugin passes around. Each class has vLLM's name for it."""

from collections.abc import Sequence
from typing import Any, Protocol


class SchedulerOutput(Protocol):
    """Holds the scheduler's plan for one step. The dictionaries are keyed by request id."""

    num_scheduled_tokens: dict[str, int]
    total_num_scheduled_tokens: int
    scheduled_spec_decode_tokens: dict[str, list[int]]
    """This maps requests to their drafts. Under async scheduling it holds placeholders, which reserve room."""
    num_spec_tokens_to_schedule: int
    """A model drafter is to propose this many tokens after the step."""
    scheduled_new_reqs: list[Any]
    scheduled_cached_reqs: Any
    finished_req_ids: set[str]


class Request(Protocol):
    """Describes a request as the scheduler holds it."""

    request_id: str
    sampling_params: Any
    cache_salt: str | None
    resumable: bool
    all_token_ids: Sequence[int]
    max_tokens: int
    num_tokens: int
    num_output_tokens: int


class BatchExecutionDescriptor(Protocol):
    """Describes the size of batch for which one CUDA graph was captured."""

    cg_mode: Any
    num_tokens: int
    num_reqs: int
    uniform_token_count: int | None
    """Every request must have this many tokens. It is None if their counts may differ."""
    max_query_len: int | None
    """No request may have more tokens than this, in a graph that lets their counts differ."""
