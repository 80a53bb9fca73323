from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agspec_adapters.vllm import versions
from agspec_adapters.vllm.draft_limits import DraftLimits, padded


@given(st.lists(st.integers(0, 20), max_size=8), st.integers(0, 12), st.integers(0, 60))
def test_cutting_keeps_all_that_fits_and_takes_from_the_longest(lens, width, budget):
    drafts = {str(key): list(range(length)) for key, length in enumerate(lens)}
    kept = DraftLimits(width).cut(drafts, budget)
    assert [len(draft) for draft in drafts.values()] == lens
    assert all(draft and draft == drafts[key][: len(draft)] and len(draft) <= width for key, draft in kept.items())
    assert sum(map(len, kept.values())) == min(budget, sum(min(length, width) for length in lens))
    longest = max(map(len, kept.values()), default=0)
    assert all(len(kept.get(key, ())) >= min(len(draft), width, longest - 1) for key, draft in drafts.items())


@pytest.mark.parametrize(("requests", "depth", "budget"), [(1, 0, 64), (33, 0, 479), (600, 0, 0), (200, 3, 600)])
def test_drafts_end_at_the_largest_graph_but_a_model_drafter_keeps_its_own(requests, depth, budget):
    assert DraftLimits(64, 512).budget(requests, depth) == budget


@pytest.mark.parametrize(("prompt_tokens", "budget"), [(400, 110), (510, 0), (511, 128)])
def test_drafts_do_not_push_a_step_with_a_prompt_out_of_its_graph(prompt_tokens, budget):
    assert DraftLimits(64, 512).budget(2, prompt_tokens=prompt_tokens) == budget


@pytest.mark.parametrize(
    ("lens", "room", "budget", "found"),
    [((2, 0), 8, 99, (3, 7)), ((7, 6), 6, 99, (3, 3)), ((7, 6), 8, 13, (3, 3)), ((0, 0), 8, 99, (0, 7))],
)
def test_a_uniform_length_holds_the_longest_draft_if_it_fits(lens, room, budget, found):
    drafts = {key: [9] * length for key, length in zip("ab", lens, strict=True)}
    assert DraftLimits(7, uniform_lens=(0, 1, 3, 7)).uniform_range(drafts, dict.fromkeys("ab", room), budget) == found


def test_the_rest_of_a_proposal_is_the_first_padding():
    assert padded({"a": [1]}, {"a": [1, 2], "b": [7, 8, 9, 10]}, {"a": 8, "b": 8}, 3) == {
        "a": [1, 2, 0],
        "b": [7, 8, 9],
    }


def test_a_steps_tokens_are_found_inside_vllms_wrappers():
    sampled = SimpleNamespace(copy_event=None)
    assert versions.sampled_output(SimpleNamespace(_output=SimpleNamespace(output=sampled))) is sampled
