"""Merging a model drafter's proposal with retrieval, through the native step."""

import random

import pytest

from agspec_core import _native
from agspec_core.policies import adaptive
from agspec_core.policies.cost import LIGHT, LOADED
from agspec_core.policies.paper import PaperSettings
from harness.stepping import tokens

TEXT = list(range(1000, 4000))
NEW = list(range(50_000, 53_000))


class Request:
    """It has TEXT in its prompt."""

    def __init__(self, policy=None, index=adaptive.INDEX):
        self.policy = policy or adaptive.policy(LIGHT)
        self.batch = _native.Batch(self.policy)
        self.batch.start(0, _native.LiveIndex(index), "", tokens(TEXT))
        self.offset = 0

    def step(self, written, proposal, verified=0, longest=32, **more):
        columns = {"request_ids": [0], "offsets": [self.offset], "token_counts": [len(written)], "finished": [0]}
        self.offset += len(written)
        return self.batch.step(
            **columns,
            verified_lens=[verified],
            max_draft_lens=[longest],
            tokens=written,
            **{"proposal_lens": [len(proposal)], "proposals": proposal} | more,
        )

    def copy(self, count):
        for at in range(count):
            self.step([TEXT[at]], [])


def test_a_proposal_that_leads_into_held_text_is_extended():
    drafts = Request().step(NEW[:5], TEXT[500:503])
    assert len(drafts.tokens) > 5
    assert drafts.tokens == TEXT[500 : 500 + len(drafts.tokens)]
    assert len(drafts.chances) == len(drafts.tokens)


def test_a_proposal_of_new_text_goes_through():
    assert Request().step(NEW[:5], NEW[5:8]).tokens == NEW[5:8]


def test_a_long_copy_overrules_a_proposal_where_that_strays():
    request = Request()
    request.copy(100)
    assert request.step([TEXT[100]], [TEXT[101], 7, 8]).tokens == TEXT[101:133]


def test_a_weak_match_does_not():
    assert Request().step([*NEW[:5], TEXT[700]], NEW[5:8]).tokens == NEW[5:8]


def test_agreement_raises_a_tokens_chance():
    written = [*NEW[:5], *TEXT[700:702]]
    alone, agreed = Request().step(written, []), Request().step(written, TEXT[702:705])
    assert agreed.tokens[0] == alone.tokens[0]
    assert 1 - agreed.chances[0] < (1 - alone.chances[0]) / 3


@pytest.mark.parametrize("skill", [0.3, 0.9])
def test_the_drafters_chances_are_learned(skill):
    request, chance, at, step, given = Request(), random.Random(0), 0, 1, []
    while at < 2500:
        right = next((depth for depth in range(3) if chance.random() > skill), 3)
        proposal = [token + 9000 * (depth >= right) for depth, token in enumerate(NEW[at + step : at + step + 3])]
        drafts = request.step(NEW[at : at + step], proposal, verified=3)
        given.append(drafts.chances[0])
        at, step = at + step, min(right, len(drafts.tokens)) + 1
    assert sum(given[-200:]) / 200 == pytest.approx(skill, abs=0.06)


def test_under_load_a_weak_drafters_tail_is_cut_but_never_its_first_token():
    request = Request(adaptive.policy(LOADED))
    lens = [len(request.step([NEW[at]], [7, 8, 9]).tokens) for at in range(100)]
    assert (lens[0], lens[-1], min(lens)) == (3, 1, 1)


@pytest.mark.parametrize("limit", [{"draft_budget": 2}, {"longest": 2}])
def test_a_limit_covers_the_proposal_too(limit):
    assert Request().step(NEW[:5], TEXT[500:503], **limit).tokens == TEXT[500:502]


def test_cap_limits_only_what_retrieval_adds():
    assert Request(adaptive.policy(LIGHT, cap=1)).step(NEW[:5], TEXT[500:503]).tokens == TEXT[500:503]


def test_the_tallies_hold_only_what_retrieval_added():
    request = Request()
    drafted = len(request.step(NEW[:5], TEXT[500:503]).tokens)
    request.step([*TEXT[500:505], 7], [], verified=drafted, drafter_accepted_tokens=3)
    tallies = [tally for row in request.policy.roles()[""].tallies for tally in row]
    assert (sum(each.drafted for each in tallies), sum(each.accepted for each in tallies)) == (drafted - 3, 2)
    assert request.policy.step_counts().drafter_accepted == 3


@pytest.mark.parametrize(("proposal", "draft"), [(TEXT[10:13], TEXT[10:20]), ([TEXT[10], 7, 8], [])])
def test_the_published_policy_only_extends(proposal, draft):
    request = Request(PaperSettings(first_scale=1).policy(None), _native.IndexKind.sam)
    drafts = request.step(TEXT[:10], proposal)
    assert (drafts.tokens, drafts.chances) == (draft, [])


@pytest.mark.parametrize("wrong", [{"proposal_lens": [1, 2]}, {"proposal_lens": [9]}, {"proposals": [2**32 - 1] * 3}])
def test_proposals_that_do_not_fit_are_refused(wrong):
    with pytest.raises(ValueError, match=r"proposal|token"):
        Request().step([1], [1, 2, 3], **wrong)
