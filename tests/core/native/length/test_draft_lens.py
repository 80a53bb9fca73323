"""Draft lengths follow a simulated engine's timings, and share its budget."""

import itertools
import random

import pytest

from agspec_core import _native
from agspec_core.policies import adaptive
from agspec_core.policies.cost import LIGHT, LOADED
from harness.stepping import tokens

TEXT = list(range(1000, 4000))


class Engine:
    """Each request copies TEXT, with a change every 25 tokens or so. `step_ms(requests, drafted)` is the hardware."""

    def __init__(self, step_ms, cost=None, graph_sizes=(), seed=0, uniform_lens=(), timings=()):
        self.step_ms = step_ms
        self.policy = adaptive.policy(cost)
        self.batch = _native.Batch(self.policy, graph_sizes, uniform_lens, timings)
        self.uniform_lens = uniform_lens
        self.written, self.seconds = 0, 0.0
        self.chance = random.Random(seed)

    def run(self, requests, steps, contexts=None, context_ms=0, timed_every=1):
        """Returns the mean draft length over the last half. A drafted token costs `context_ms` for each of context."""
        rows, lens, contexts = range(requests), [], contexts or [len(TEXT)] * requests
        self.drafted = [0] * requests
        for row, context in enumerate(contexts):
            prompt = [*range(100_000, 100_000 + context - len(TEXT)), *TEXT]
            self.batch.start(row, _native.LiveIndex(adaptive.INDEX), "", tokens(prompt))
        offsets, drafts = [0] * requests, [[]] * requests
        for step in range(steps):
            written = [self._write(offset, draft) for offset, draft in zip(offsets, drafts, strict=True)]
            drafted = self._verified(list(map(len, drafts)))
            noise = self.chance.lognormvariate(0, 0.05) * (20 if self.chance.random() < 0.01 else 1)
            step_ms = self.step_ms(requests, drafted)
            step_ms += context_ms * sum(len(draft) * context for draft, context in zip(drafts, contexts, strict=True))
            self.drafted = [total + len(draft) for total, draft in zip(self.drafted, drafts, strict=True)]
            micros = 0 if step % timed_every else round(1000 * noise * step_ms)
            self.written += sum(map(len, written))
            self.seconds += step_ms / 1000
            answer = self.batch.step(
                request_ids=list(rows),
                offsets=offsets,
                token_counts=list(map(len, written)),
                verified_lens=list(map(len, drafts)),
                max_draft_lens=[64] * requests,
                finished=[0] * requests,
                tokens=[token for each in written for token in each],
                timing=[micros, requests, sum(map(bool, drafts)), drafted, sum(contexts) + sum(offsets)],
            )
            rest = iter(answer.tokens)
            drafts = [[next(rest) for _ in range(length)] for length in answer.draft_lens]
            offsets = [offset + len(each) for offset, each in zip(offsets, written, strict=True)]
            lens.append(len(answer.tokens) / requests)
        return sum(lens[steps // 2 :]) / len(lens[steps // 2 :])

    def _verified(self, lens):
        return (
            len(lens) * min(each for each in self.uniform_lens if each >= max(lens)) if self.uniform_lens else sum(lens)
        )

    def _write(self, offset, draft):
        written = []
        while not written or draft[: len(written)] == written:
            changed = self.chance.random() < 0.04
            written.append(self.chance.randrange(10_000, 99_000) if changed else TEXT[(offset + len(written)) % 3000])
        return written


def gpu(requests, drafted):
    """Bound by memory up to 150 tokens, and by arithmetic beyond."""
    return 13 + 0.02 * drafted + 0.08 * max(0, requests + drafted - 150)


@pytest.mark.parametrize(("requests", "price"), [(1, 0.02), (1, 0.1), (8, 0.3)])
def test_the_price_is_fitted_through_noise_and_pauses(requests, price):
    engine = Engine(lambda requests, drafted: 10 * (1 + price * drafted / requests))
    engine.run(requests, 600)
    assert engine.batch.usual_price() == pytest.approx(price, rel=0.5)


@pytest.mark.parametrize("timed_every", [3, 10])
def test_the_price_holds_where_most_steps_read_prompts_and_cannot_be_timed(timed_every):
    def price(seed):
        engine = Engine(lambda requests, drafted: 10 * (1 + 0.5 * drafted / requests), seed=seed)
        engine.run(32, 300, timed_every=timed_every)
        return engine.batch.usual_price()

    assert sum(map(price, range(5))) / 5 == pytest.approx(0.5, rel=0.15)


def test_a_fit_that_began_with_one_request_soon_prices_a_batch_that_is_bound_by_arithmetic():
    def price(seed):
        engine = Engine(lambda requests, drafted: 3 + 1.5 * requests + 1.2 * drafted, seed=seed)
        engine.run(1, 6)
        engine.run(32, 60, timed_every=3)
        return engine.batch.usual_price()

    assert sum(map(price, range(5))) / 5 == pytest.approx(1.2 / (51 / 32), rel=0.2)


def test_drafts_shorten_as_the_load_rises_and_come_back():
    engine = Engine(gpu)
    alone, busy, crowded, alone_again = (engine.run(requests, 150) for requests in (1, 16, 128, 1))
    assert alone > 2 * busy > 4 * crowded
    assert alone_again > 0.8 * alone


def test_drafts_stop_when_verifying_is_dearer_than_decoding_and_are_tried_again():
    engine = Engine(lambda requests, drafted: 10 + 15 * drafted)
    assert engine.run(1, 400) < 0.05
    engine.step_ms = gpu
    assert engine.run(1, 4000) > 15


# By the step's number and its drafted tokens: how many times as long it takes.
UPSETS = {
    "warm-up": lambda step, drafted: 30 if step < 12 else 1,
    "long warm-up": lambda step, drafted: 100 if step < 80 else 1,
    "fading warm-up": lambda step, drafted: 1 + 200 * 0.9**step,
    "only drafts compile": lambda step, drafted: 50 if step < 60 and drafted else 1,
    "long drafts compile": lambda step, drafted: 300 if step < 60 and drafted > 12 else 1,
    "every other step": lambda step, drafted: 30 if step < 60 and step % 2 else 1,
    "a stall": lambda step, drafted: 2000 if 50 <= step < 55 else 1,
    "a neighbour comes": lambda step, drafted: 5 if step > 50 else 1,
    "a neighbour goes": lambda step, drafted: 1.8 if step < 90 else 1,
}


@pytest.mark.parametrize("requests", [1, 4, 16])
@pytest.mark.parametrize("upset", UPSETS)
def test_drafts_survive_an_upset(upset, requests):
    def mean_len(slowness, seed):
        steps = itertools.count()
        engine = Engine(lambda *batch: gpu(*batch) * slowness(next(steps), batch[1]), seed=seed)
        return engine.run(requests, 400)

    usual = mean_len(lambda step, drafted: 1, 0)
    assert min(mean_len(UPSETS[upset], seed) for seed in range(3)) > usual / 2


def test_drafts_fill_the_graph_that_is_paid_for():
    sizes = [32, 64, 96, 128, 160, 192, 256, 320, 384, 512]

    def waste(told):
        unused = []

        def stairs(requests, drafted):
            padded = next((size for size in sizes if size >= requests + drafted), requests + drafted)
            unused.append(padded - requests - drafted)
            return 10 + 0.08 * padded

        Engine(stairs, graph_sizes=told).run(12, 300)
        return sum(unused[100:]) / 200

    assert waste(sizes) < waste(()) / 4


SIZES = [1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256, 320, 384, 512]


def in_graphs(step_ms):
    """`step_ms(padded tokens, drafted tokens)`."""
    return lambda requests, drafted: step_ms(
        min(n for n in [*SIZES, requests + drafted + 9999] if n >= requests + drafted), drafted
    )


def timed_at_start(step_ms):
    """As the self-check does: each graph, full or nearly empty, in no order."""
    batches = [(requests, 0) for requests in (1, 32, 64, 1) * 2]
    for number, (before, size) in enumerate(itertools.pairwise(SIZES)):
        tokens = before + 1 if number % 2 else size
        requests = max(1, tokens // (65 if number % 3 else 8))
        batches.append((requests, tokens - requests))
    random.Random(0).shuffle(batches)
    return [[round(1000 * step_ms(*batch)), batch[0], batch[0] * bool(batch[1]), batch[1], 100] for batch in batches]


def test_the_rest_of_a_graph_is_not_free_where_tokens_load_experts():
    def mean_len(expert_ms):
        step_ms = in_graphs(lambda padded, drafted: 5 + 0.002 * padded + expert_ms * drafted)
        return Engine(step_ms, graph_sizes=SIZES).run(8, 400)

    def best_speed_share(expert_ms):
        step_ms = in_graphs(lambda padded, drafted: 5 + 0.002 * padded + expert_ms * drafted)
        told, untold = (Engine(step_ms, graph_sizes=sizes) for sizes in ([64, 512], ()))
        for engine in (told, untold):
            engine.run(8, 400)
        return (told.written / told.seconds) / (untold.written / untold.seconds)

    assert mean_len(0.3) < mean_len(0) / 3
    assert best_speed_share(0.3) > 0.95


@pytest.mark.parametrize("token_ms", [0.005, 0.1, 0.6])
def test_timings_from_start_up_give_the_first_steps_their_price(token_ms):
    step_ms = in_graphs(lambda padded, drafted: 10 + token_ms * padded)
    seeded, cold = (Engine(step_ms, graph_sizes=SIZES, timings=each) for each in (timed_at_start(step_ms), ()))
    for engine in (seeded, cold):
        engine.run(8, 2)
    assert cold.batch.usual_price() == LOADED.per_token
    assert seeded.batch.usual_price() == pytest.approx(8 * token_ms / (10 + 8 * token_ms), rel=0.5, abs=0.01)


@pytest.mark.parametrize("requests", [1, 8, 48])
def test_one_length_for_all_is_chosen_about_as_well_as_the_best_fixed_one(requests):
    def speed(lens):
        engine = Engine(gpu, uniform_lens=lens)
        engine.run(requests, 500)
        return engine.written / engine.seconds

    assert speed((0, 1, 3, 7, 15, 31)) > 0.93 * max(speed((length,)) for length in (1, 3, 7, 15, 31))


def test_a_long_context_gets_shorter_drafts_only_where_they_cost_more():
    def short_over_long(context_ms):
        engine = Engine(gpu)
        engine.run(4, 400, [3000, 3000, 120_000, 120_000], context_ms)
        return sum(engine.drafted[:2]) / sum(engine.drafted[2:])

    assert short_over_long(0.23 / 64_000) > 2  # MLA, with 16 heads on a GPU.
    assert short_over_long(0) < 1.3


def test_having_any_draft_is_priced_by_the_context_where_that_slows_attention_down():
    def draft_len(context, context_ms):
        def step_ms(drafted, context):
            return gpu(1, drafted) + context_ms * context * (drafted > 0)

        steps = list(itertools.product([0, 1, 8, 32], [16, 10_000, 20_000])) * 20
        timings = [[round(1000 * step_ms(*step)), 1, int(step[0] > 0), *step] for step in steps]
        engine = Engine(lambda requests, drafted: step_ms(drafted, context), timings=timings)
        return engine.run(1, 20, [context], timed_every=1000)

    assert draft_len(600_000, context_ms=0) > 10
    assert draft_len(3000, context_ms=0.002) > 10
    assert draft_len(600_000, context_ms=0.002) < 1  # A draft then costs more than the 64 steps that it could save.


def test_a_large_batch_feels_its_way_to_long_drafts():
    totals = []
    Engine(lambda requests, drafted: totals.append(drafted) or 10 + 0.3 * (requests + drafted)).run(32, 60)
    assert max(totals[:9]) == 16
    assert all(total <= 16 + 2 * max(totals[:step]) for step, total in enumerate(totals) if step)
    assert 200 < max(totals) < 1000  # Unchecked, the first steps would draft thousands.


def test_a_given_cost_ignores_the_timings():
    engine = Engine(lambda requests, drafted: 10 + 15 * drafted, LOADED)
    assert engine.run(1, 100) > 5
    assert engine.batch.usual_price() == LOADED.per_token


@pytest.mark.parametrize("budget", [1, 5, 12])
def test_a_short_budget_goes_to_the_likelier_draft(budget):
    def draft_lens(budget):
        """Row 1 has been copying all along, and row 0 has only just begun to."""
        batch = _native.Batch(adaptive.policy(LIGHT))
        for row in (0, 1):
            batch.start(row, _native.LiveIndex(adaptive.INDEX), "", tokens(TEXT))
        for offset in range(60):
            drafts = batch.step(
                request_ids=[0, 1],
                offsets=[offset] * 2,
                token_counts=[1, 1],
                verified_lens=[0, 0],
                max_draft_lens=[64, 64],
                finished=[0, 0],
                tokens=[TEXT[offset if offset > 57 else offset * 37], TEXT[offset]],
                draft_budget=budget,
            )
        return drafts.draft_lens

    weak, strong = draft_lens(0)
    assert 0 < weak < strong
    weak, strong = draft_lens(budget)
    assert weak + strong == budget
    assert weak < strong


def test_a_batch_that_is_spread_over_threads_gets_each_requests_own_draft():
    batch, rows = _native.Batch(adaptive.policy(LIGHT)), range(200)
    for row in rows:
        batch.start(row, _native.LiveIndex(adaptive.INDEX), "", tokens([*TEXT[row : row + 60], *TEXT[row : row + 20]]))
    for offset in range(20):
        columns = {"offsets": offset, "token_counts": 1, "verified_lens": 0, "max_draft_lens": 2, "finished": 0}
        drafts = batch.step(
            request_ids=list(rows),
            tokens=[TEXT[row + 20 + offset] for row in rows],
            **{name: [value] * len(rows) for name, value in columns.items()},
        )
        assert drafts.tokens == [token for row in rows for token in TEXT[row + 21 + offset :][:2]]


def test_two_rows_for_one_request_are_refused():
    columns = dict.fromkeys(["request_ids", "offsets", "token_counts", "verified_lens", "max_draft_lens", "finished"])
    with pytest.raises(ValueError, match="two rows"):
        _native.Batch(adaptive.policy(None)).step(**{name: [0, 0] for name in columns}, tokens=[])
