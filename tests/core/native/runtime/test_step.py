import random
import threading

import pytest

from agspec_core import _native
from harness.stepping import SUFFIX_INDEXES, Rig, tokens


def text(seed, length):
    chance = random.Random(seed)
    return [chance.randrange(50_000) for _ in range(length)]


def columns(**changes):
    row = {"request_ids": [0], "offsets": [0], "token_counts": [1], "verified_lens": [0]}
    return row | {"max_draft_lens": [8], "finished": [0], "tokens": [1]} | changes


def test_one_call_drafts_a_ragged_batch():
    rig = Rig()
    for prompt in ([1, 2, 3, 4, 5, 1], [7], [1, 9]):
        rig.start(prompt, session=_native.LiveIndex())
    drafts = rig.batch.step(
        request_ids=[0, 1, 2],
        offsets=[0, 0, 0],
        token_counts=[2, 1, 1],
        verified_lens=[0, 0, 0],
        max_draft_lens=[2, 8, 8],
        finished=[0, 0, 0],
        tokens=[2, 3, 8, 1],
    )
    assert (drafts.draft_lens, drafts.match_lens, drafts.tokens) == ([2, 0, 1], [3, 0, 1], [4, 5, 9])


@pytest.mark.parametrize("changes", [{"offsets": [3]}, {"request_ids": [5]}])
def test_a_gap_or_an_unknown_request_is_reported_lost(changes):
    rig = Rig()
    rig.start([1, 2])
    step = columns(**changes)
    drafts = rig.batch.step(**step)
    assert (drafts.lost_request_ids, drafts.draft_lens) == (step["request_ids"], [0])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"offsets": []}, "every column"), ({"token_counts": [2]}, "add up"), ({"tokens": [2**31]}, "token id")],
)
def test_a_malformed_step_changes_nothing(changes, cause):
    rig = Rig()
    rig.start([1, 2])
    with pytest.raises(ValueError, match=cause):
        rig.batch.step(**columns(**changes))
    assert rig.batch.step(**columns()).tokens == [2]


def test_a_finished_request_leaves_its_last_tokens_to_the_next():
    rig = Rig()
    rig.step(rig.start([1]), [2, 3, 4], finished=True)
    assert rig.batch.request_count() == 0
    assert rig.step(rig.start([9]), [3]).tokens == [4]


def test_sessions_share_no_text():
    rig = Rig()
    rig.add_file([1, 2, 3])
    rig.start([1, 2, 3])
    assert rig.step(rig.start([9], session=_native.LiveIndex()), [1]).tokens == []


def keep_all(turns):
    return turns


def elide_old_turns(turns):
    return [turn if age < 3 else [1, 2, 3] for age, turn in reversed(list(enumerate(reversed(turns))))]


def slide_window(turns):
    return turns[-5:]


@pytest.mark.parametrize("index_kind", SUFFIX_INDEXES)
@pytest.mark.parametrize("condense", [keep_all, elide_old_turns, slide_window])
def test_resent_history_is_indexed_about_once(condense, index_kind):
    rig = Rig(index_kind)
    turns = [text(turn, 1000) for turn in range(40)]
    for count in range(1, len(turns) + 1):
        rig.start(text("system", 1000) + [token for turn in condense(turns[:count]) for token in turn])
    assert 41_000 <= rig.session.token_count() <= 41_000 * 1.15
    for turn in turns:
        assert rig.propose(turn[500:504]).tokens == turn[504:508]


@pytest.mark.parametrize("index_kind", SUFFIX_INDEXES)
def test_a_resent_prompt_gets_no_second_vote(index_kind):
    rig = Rig(index_kind)
    resent = [*text(0, 100), 1, 5, 5, 5, 9]
    rig.start([*text(1, 100), 1, 6, 6, 6, 1, 6, 6, 6])
    for _ in range(5):
        rig.start(resent)
    assert rig.propose([60_000, 1]).tokens == [6]


def test_drafts_stay_right_while_another_thread_indexes():
    rig = Rig(cap=8)
    file = list(range(100_000, 400_000))
    ingest = threading.Thread(target=rig.session.add_file, args=(tokens(file), 0, 0, 0))
    ingest.start()
    partial = 0
    while ingest.is_alive():
        early, late = rig.propose(file[:8]).tokens, rig.propose(file[-16:-8]).tokens
        assert early in ([], file[8:16])
        partial += bool(early) and not late
    assert partial, "no draft was served while the file was being indexed"
    assert rig.propose(file[-16:-8]).tokens == file[-8:]
