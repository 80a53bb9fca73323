import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agspec_core import _native
from agspec_core.corpora.global_corpus import corpus_in_memory
from agspec_core.corpora.live import Corpus
from agspec_core.offline.replay.score import NO_DRAFT, Totals, verify
from agspec_core.policies import adaptive
from agspec_core.policies.cost import LIGHT, LOADED, Cost
from agspec_core.policies.paper import PaperSettings
from agspec_core.text.token_traits import token_traits
from agspec_core.text.tokenizer import load_tokenizer
from harness import SMOL, SOURCE
from harness.stepping import Rig, tokens

TEXT = list(range(1000, 1400))


def learned(cost=LIGHT, corpus=()):
    rig = Rig(adaptive.INDEX)
    rig.policy = adaptive.policy(cost, corpus_in_memory(map(tokens, corpus)) if corpus else None)
    rig.batch = _native.Batch(rig.policy)
    return rig


def decode(rig, prompt, output, session=None):
    """Returns the steps, and every drafted token."""
    request, steps, drafted, position = rig.start(prompt, session=session), [NO_DRAFT], [], 0
    while (end := position + steps[-1].accepted + 1) < len(output):
        draft = rig.step(request, output[position:end], verified=steps[-1].drafted).tokens
        steps.append(verify(draft, output, end))
        drafted, position = drafted + draft, end
    return Totals.of(steps), drafted


def test_the_shipped_weights_draft_a_first_request_from_each_corpus():
    for corpus in (Corpus.SESSION, Corpus.WORKSPACE, Corpus.GLOBAL):
        rig = learned(LOADED, [TEXT] if corpus == Corpus.GLOBAL else ())
        if corpus == Corpus.SESSION:
            rig.start(TEXT)
        if corpus == Corpus.WORKSPACE:
            rig.add_file(TEXT)
        draft = rig.propose(TEXT[:40])
        assert (draft.corpus, draft.match_len) == (corpus, 40)
        assert draft.tokens == TEXT[40 : 40 + len(draft.tokens)]
        assert decode(rig, TEXT[:40], TEXT[40:160])[0].accept_len >= 10


def test_drafts_shorten_as_verifying_gets_dearer():
    lengths = []
    for per_token in (0.001, 0.1, 0.9):
        rig = learned(Cost(per_token, 64))
        rig.start(TEXT)
        lengths.append(len(rig.propose(TEXT[:4]).tokens))
    assert lengths[0] > lengths[1] > lengths[2] == 0


def test_a_copy_resumes_straight_after_a_changed_token():
    output = [5000 + n if n % 20 == 19 else token for n, token in enumerate(TEXT)]
    totals, _ = decode(learned(), TEXT, output)
    assert totals.steps < 30  # A suffix match needs two steps for each of the 20 changes.


def test_a_rename_is_followed_through_a_copy():
    source = [7 if n % 20 == 19 else token for n, token in enumerate(TEXT)]
    totals, _ = decode(learned(), source, [8 if token == 7 else token for token in source])
    assert totals.steps < 16  # Otherwise each of the 20 changes would end a step.


@pytest.mark.parametrize("name", ["tekken", SMOL])
def test_a_tokens_traits_are_its_kind_and_length(name):
    tokenizer = load_tokenizer(name)
    kinds = {"\n": 1, "(": 4, '"': 5, ",": 6, "=": 7, "7": 8, " the": 9, " The": 10, "ing": 11}
    for text, kind in kinds.items():
        (token,) = tokenizer.encode(text)
        assert divmod(token_traits(tokenizer).bits[token] & 0xFF, 16) == (len(text), kind)


def test_drafts_stop_on_noise_and_come_back_on_a_copy():
    rig, chance = learned(LOADED), random.Random(0)
    noise = [chance.randrange(50) for _ in range(6000)]
    decode(rig, [1], noise[:5000])
    late, _ = decode(rig, [1], noise[5000:])
    assert late.drafted < 0.05 * late.steps
    assert decode(rig, TEXT, TEXT)[0].accept_len > 5


def test_what_sessions_share_does_not_depend_on_which_tokens_they_wrote(tokenizer):
    """A weight keyed by token would set every two spellings apart. Collisions in a session's own tables part some."""
    text = tokenizer.encode(SOURCE.replace("name", "key") + SOURCE).tolist()
    names = {token: number for number, token in enumerate(dict.fromkeys(text))}
    weights = []
    for offset in range(0, 120_000, 10_000):
        rig = learned()
        decode(rig, [offset + 999], [names[token] + offset for token in text])
        weights.append(rig.policy.weights())
    assert weights[0] != learned().policy.weights()
    gaps = [np.abs(np.subtract(*pair)).max() for pair in itertools.combinations(weights, 2)]
    assert min(gaps) < 2e-3


def test_no_draft_holds_another_sessions_text():
    rig = learned()
    decode(rig, TEXT, TEXT)
    other = [token for pair in zip(TEXT[:50], range(50), strict=True) for token in pair] * 2
    _, drafted = decode(rig, [7], other, session=_native.LiveIndex(adaptive.INDEX))
    assert drafted
    assert set(drafted) <= {7, *other}


text = st.lists(st.sampled_from([0, 1, 2, 70_000]), max_size=40)


@given(
    corpus=st.lists(text, max_size=3),
    file=text,
    prompt=text,
    steps=st.lists(st.tuples(text, st.integers(0, 70)), max_size=8),
)
def test_whatever_is_written_drafts_keep_to_their_limit_and_to_known_tokens(corpus, file, prompt, steps):
    rig = learned(corpus=corpus)
    rig.add_file(file)
    request, known = rig.start(prompt), {*file, *prompt}.union(*corpus)
    for written, limit in steps:
        known |= set(written)
        draft = rig.step(request, written, verified=limit, limit=limit).tokens
        assert len(draft) <= min(limit, LIGHT.max_draft_len)
        assert set(draft) <= known


def test_a_policy_refuses_an_index_that_it_cannot_read():
    with pytest.raises(ValueError, match="its own index"):
        learned().start([1], session=_native.LiveIndex())
    with pytest.raises(ValueError, match="a suffix index"):
        PaperSettings().policy().propose(_native.LiveIndex(adaptive.INDEX), tokens([1]), "")


def test_a_batch_that_all_copies_still_gets_long_right_drafts():
    rig, count = learned(), 64
    for row in range(count):
        rig.batch.start(row, _native.LiveIndex(adaptive.INDEX), "", tokens(TEXT + TEXT[:30]))
    position, length = 30, 0
    for _ in range(5):
        written = TEXT[position : position + length + 1]
        columns = {
            "offsets": position - 30,
            "token_counts": len(written),
            "verified_lens": length,
            "max_draft_lens": 64,
        }
        rows = {name: [value] * count for name, value in (columns | {"finished": 0}).items()}
        drafts = rig.batch.step(request_ids=list(range(count)), tokens=written * count, **rows)
        position, length = position + len(written), drafts.draft_lens[0]
        assert drafts.tokens == TEXT[position : position + length] * count
    assert length == 64
