"""The C++ core. Its contracts are in the headers under `native/`. Token arrays are `array("I")`."""

from array import array
from collections.abc import Sequence

MAX_MATCH: int
MAX_OCCURRENCES: int
MIN_SCALE: float

class Session:
    def add_tool_output(self, tokens: array[int], form: int) -> None: ...
    def add_file(self, tokens: array[int], form: int, file: int, version: int) -> int: ...
    def set_version(self, document: int, file: int, version: int) -> None: ...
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
    tallies: list[Tally]  # By corpus.

class PaperPolicy:
    def __init__(self, cap: int, first_scale: float, rate: float, break_even: float) -> None: ...
    def roles(self) -> dict[str, Role]: ...
    def propose(self, session: Session, context: array[int], role: str) -> Draft:
        """Draft without indexing `context` or learning."""

class Drafts:
    draft_lens: list[int]
    match_lens: list[int]
    corpora: list[int]
    forms: list[int]
    tokens: list[int]
    lost_request_ids: list[int]

class Drafter:
    def __init__(self, policy: PaperPolicy) -> None: ...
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
    ) -> Drafts: ...
    def request_count(self) -> int: ...
