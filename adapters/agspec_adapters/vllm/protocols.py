"""The parts of vLLM's objects that the plugin passes around. Each class has the name of the one that it describes."""

from collections.abc import Sequence
from typing import Any, Protocol


class SchedulerOutput(Protocol):
    """The plan for one step. The dictionaries are keyed by request id."""

    num_scheduled_tokens: dict[str, int]
    total_num_scheduled_tokens: int
    scheduled_spec_decode_tokens: dict[str, list[int]]
    """Each request's draft. In the fast mode the scheduler puts placeholders here, to reserve room for one."""
    num_spec_tokens_to_schedule: int
    """How many tokens a model drafter is to propose after this step."""
    scheduled_new_reqs: list[Any]
    scheduled_cached_reqs: Any
    finished_req_ids: set[str]


class Request(Protocol):
    """A request as the scheduler holds it."""

    request_id: str
    sampling_params: Any
    cache_salt: str | None
    resumable: bool
    all_token_ids: Sequence[int]
    max_tokens: int
    num_tokens: int
    num_output_tokens: int


class BatchExecutionDescriptor(Protocol):
    """The size of a batch, as one CUDA graph was captured for it."""

    cg_mode: Any
    num_tokens: int
    num_reqs: int
    uniform_token_count: int | None
    """The tokens of each request, if the graph needs all to have as many."""
    max_query_len: int | None
    """The most tokens of one request, if the graph lets their counts differ."""
