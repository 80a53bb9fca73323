from collections import Counter

import pytest

from agspec_core import _native
from agspec_core.corpora.live import Corpus
from agspec_core.policies.profile import Curve
from harness.stepping import Rig

FILE = list(range(100, 200))


def test_the_longer_live_match_wins():
    rig = Rig()
    rig.start([2, 3, 50])
    rig.add_file([1, 2, 3, 60])
    draft = rig.propose([1, 2, 3])
    assert (draft.corpus, draft.match_len, draft.tokens) == (Corpus.WORKSPACE, 3, [60])


def test_a_tie_goes_to_the_session():
    rig = Rig()
    rig.add_file([1, 2, 60])
    rig.start([1, 2, 50])
    draft = rig.propose([1, 2])
    assert (draft.corpus, draft.tokens) == (Corpus.SESSION, [50])


def test_the_session_takes_the_largest_group_of_three_tokens():
    rig = Rig(first_scale=3)
    # 5 is the commonest next token, but 6 7 8 is the commonest three.
    for continuation in ([6, 7, 8], [6, 7, 8], [5, 10, 11], [5, 12, 13], [5, 14, 15]):
        rig.start([1, *continuation])
    assert rig.propose([1]).tokens == [6, 7, 8]


def test_the_workspace_takes_the_first_occurrence():
    rig = Rig()
    rig.add_file([1, 5, 1, 6, 1, 6])
    rig.add_file([1, 6])
    assert rig.propose([9, 1]).tokens == [5]


@pytest.mark.parametrize(("context", "corpus"), [([2, 3, 4], Corpus.SESSION), ([1, 2, 3, 4], Corpus.GLOBAL)])
def test_the_global_corpus_must_beat_a_live_match_by_the_margin(context, corpus):
    rig = Rig(corpus=[[1, 2, 3, 4, 70]], margin=2)
    rig.start([3, 4, 50])
    assert rig.propose(context).corpus == corpus


def test_with_no_live_match_any_global_one_serves():
    assert Rig(corpus=[[4, 70], [5, 6]], margin=5, first_scale=9).propose([4]).tokens == [70]


def test_the_cap_is_the_last_length_whose_survival_pays():
    """The published example: Pr(R >= 11) = 0.12 and Pr(R >= 12) = 0.09, with a break-even of 0.1."""
    curve = Curve.of(Counter({0: 50, 4: 38, 11: 3, 30: 9}), max_len=24, break_even=0.1)
    assert (curve.survival[10], curve.survival[11], curve.cap) == (0.12, 0.09, 11)


def test_no_match_gives_no_draft():
    rig = Rig()
    rig.add_file(FILE)
    drafts = rig.step(rig.start([1, 2]), [3])
    assert (drafts.tokens, drafts.match_lens, drafts.corpora) == ([], [0], [Corpus.NONE])


def test_a_requests_own_tail_never_wins():
    rig = Rig()
    drafts = rig.step(rig.start([2, 9, 1]), [2])
    assert (drafts.match_lens, drafts.tokens) == ([1], [9])


def test_a_draft_stops_at_its_documents_end():
    rig = Rig(first_scale=10)
    rig.add_file([1, 2, 3])
    rig.add_file([4, 5, 6])
    assert rig.propose([1]).tokens == [2, 3]


@pytest.mark.parametrize(
    ("scale", "match_len", "cap", "draft_len"),
    [(1, 5, 24, 5), (0.5, 5, 24, 3), (0.5, 1, 24, 1), (0.1, 2, 24, 1), (0.25, 9, 24, 2), (2, 20, 11, 11)],
)
def test_length_is_the_scaled_match_rounded_half_up_and_clipped(scale, match_len, cap, draft_len):
    rig = Rig(first_scale=scale, cap=cap)
    rig.add_file(FILE)
    assert rig.propose(FILE[:match_len]).tokens == FILE[match_len : match_len + draft_len]


def scale_after(written, *, verified, match_len=4, file=FILE, finished=False):
    """The published example's break-even of 0.1 and cap of 11."""
    rig = Rig(cap=11, break_even=0.1, rate=0.02)
    rig.add_file(file)
    request = rig.start(FILE[: match_len - 1])
    rig.step(request, [FILE[match_len - 1]])
    rig.step(request, written, verified=verified, finished=finished)
    return rig.scale()


def test_an_accepted_draft_raises_the_scale():
    assert scale_after(FILE[4:9], verified=4) == pytest.approx(1 + 0.02 * 0.9)


def test_a_rejection_lowers_the_scale_even_at_the_cap():
    assert scale_after([104, 7], verified=4) == pytest.approx(1 - 0.02 * 0.1)
    assert scale_after([120, 7], verified=11, match_len=20) == pytest.approx(1 - 0.02 * 0.1)


@pytest.mark.parametrize(
    ("written", "step"),
    [
        pytest.param(FILE[20:32], {"verified": 11, "match_len": 20}, id="accepted whole at the cap"),
        pytest.param([7], {"verified": 0}, id="timed out"),
        pytest.param([104, 105, 7], {"verified": 2}, id="trimmed by the scheduler"),
        pytest.param([104, 105, 7], {"verified": 2, "file": FILE[:6]}, id="ran out of text"),
        pytest.param([104], {"verified": 4, "finished": True}, id="stopped inside the draft"),
    ],
)
def test_censored_steps_leave_the_scale_alone(written, step):
    assert scale_after(written, **step) == 1


def test_the_scale_settles_where_the_rejected_share_is_one_minus_the_break_even():
    rig = Rig(cap=64, break_even=0.25, rate=0.05, first_scale=0.2)
    for attempt in range(3000):
        session = _native.LiveIndex()
        request = rig.start([*FILE, 1, *FILE[:9]], session=session)
        draft = rig.step(request, [FILE[9]]).tokens
        reusable = attempt * 17 % 40  # Uniform over 0 to 39, after a match of 10.
        rig.step(request, [*draft[:reusable], 2], verified=len(draft))
    assert rig.scale() == pytest.approx(3.0, abs=0.15)


def test_each_role_keeps_its_own_scale_across_sessions():
    rig = Rig()
    request = rig.start([1, 2], role="coder", session=_native.LiveIndex())
    rig.step(request, [1])
    rig.step(request, [2, 5], verified=1, finished=True)
    request = rig.start([1, 2], role="coder", session=_native.LiveIndex())
    rig.step(request, [1])
    rig.step(request, [2, 5], verified=1)
    rig.start([1], role="executor")
    assert rig.scale("coder") == pytest.approx(1 + rig.settings.rate * (1 - rig.settings.break_even))
    assert rig.scale("executor") == 1


def test_clients_cannot_create_roles_without_bound():
    rig = Rig()
    for number in range(1000):
        rig.start([1], role=f"role-{number}")
    assert len(rig.policy.roles()) == 257
