"""The C++ core. Its contracts are in the headers under `native/`. Token arrays are `array("I")`."""

from array import array
from collections.abc import Sequence
from enum import Enum

MAX_MATCH: int
MAX_OCCURRENCES: int
FIRST_STEP_BOUND_S: float
MIN_SCALE: float
WEIGHT_COUNT: int

class Engine(Enum):
    sam = 0
    suffix = 1
    recent = 2

class Standing(Enum):
    current = 0
    outdated = 1
    deleted = 2

class Session:
    def __init__(self, engine: Engine = ...) -> None: ...
    def add_tool_output(self, tokens: array[int], form: int) -> None: ...
    def add_file(self, tokens: array[int], form: int, file: int, version: int) -> int: ...
    def set_version(self, document: int, file: int, version: int) -> None: ...
    def set_standing(self, document: int, standing: Standing) -> None: ...
    def request_count(self) -> int: ...
    def token_count(self) -> int: ...
    def memory_bytes(self) -> int: ...

class Draft:
    tokens: list[int]
    match_len: int
    corpus: int
    form: int

class Tally:
    steps: int
    drafted: int
    accepted: int

class Role:
    cap: int
    scale: float
    tallies: list[list[Tally]]  # By corpus, then form.

class StepCounts:
    by_time: list[int]
    seconds: float
    late: int
    drafter_accepted: int

class GlobalCorpus:
    def __init__(self, text: object, order: object) -> None:
        """Both are buffers of 32-bit words, which it keeps alive."""

class Policy:
    enabled: bool
    def step_counts(self) -> StepCounts: ...
    def set_caps(self, shared_cap: int, caps: dict[str, int]) -> None: ...
    def set_scale(self, role: str, scale: float) -> None: ...
    def roles(self) -> dict[str, Role]: ...
    def propose(self, session: Session, context: array[int], role: str) -> Draft:
        """Draft without indexing `context` or learning."""

class PaperPolicy(Policy):
    def __init__(
        self,
        corpus: GlobalCorpus | None,
        cap: int,
        first_scale: float,
        rate: float,
        break_even: float,
        margin: int,
        min_match: int,
        max_match: int,
        use_session: bool,
        vote: bool,
    ) -> None: ...

class Learning(Enum):
    none = 0
    serving = 1
    training = 2

class AdaptivePolicy(Policy):
    def __init__(
        self,
        corpus: GlobalCorpus | None,
        cap: int,
        price: float,
        fitted: bool,
        weights: Sequence[float],
        learning: Learning,
    ) -> None: ...
    def set_shapes(self, shapes: Sequence[int]) -> None: ...
    def set_corpus(self, corpus: GlobalCorpus | None) -> None: ...
    def weights(self) -> list[float]: ...

class Drafts:
    draft_lens: list[int]
    match_lens: list[int]
    corpora: list[int]
    forms: list[int]
    tokens: list[int]
    chances: list[float]
    lost_request_ids: list[int]

class Drafter:
    def __init__(self, policy: Policy, graph_sizes: Sequence[int] = ...) -> None: ...
    def start(self, request_id: int, session: Session, role: str, prompt: array[int]) -> None: ...
    def step(
        self,
        *,
        request_ids: Sequence[int],
        offsets: Sequence[int],
        token_counts: Sequence[int],
        verified_lens: Sequence[int],
        max_draft_lens: Sequence[int],
        finished: Sequence[int],
        tokens: Sequence[int],
        draft_budget: int = 0,
        timing: Sequence[int] = ...,
        late_steps: int = 0,
        proposal_lens: Sequence[int] = ...,
        proposals: Sequence[int] = ...,
        drafter_accepted_tokens: int = 0,
    ) -> Drafts: ...
    def usual_price(self) -> float: ...
    def request_count(self) -> int: ...
