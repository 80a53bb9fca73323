"""Plays `agspec verify`'s random traffic on an engine with AgSpec, and compares it with a plain engine's replies."""

import dataclasses
import random
import time
from collections import Counter

from agspec_adapters.vllm import versions
from agspec_cli.verify.comparison import FLOAT32_TOLERANCE, Reply, gaps, logprob_fault, token_fault
from agspec_cli.verify.traffic import Limits, Traffic, without_seed_or_allowed_tokens
from harness import SOURCE, engines, eventually
from harness.sidecars import Scripted

TIMEOUT_MS = 150
_LATE_STEPS, _EMPTY_STEPS, _EMPTY_ROWS = 0.01, 0.2, 0.15  # As fractions.
_FILLERS = (5, 6)
_CROWDING_PERIOD = 15  # In steps.


class Drafts:
    """What a scripted sidecar offers: each request's guess at its reply, in pieces of any length, or nothing."""

    def __init__(self, seed):
        self._chance = random.Random(seed)
        self._by_context = {}

    def expect(self, requests, replies):
        self._by_context = {
            (*request.prompt, *reply.tokens[:written]): request.guess(reply.tokens, _FILLERS)[written:]
            for request, reply in zip(requests, replies, strict=True)
            for written in range(len(reply.tokens))
        }

    def draft(self, tokens, limit):
        chance, guess = self._chance, self._by_context.get(tuple(tokens))
        if not guess or chance.random() < _EMPTY_ROWS:
            return []
        length = chance.choice([limit, chance.randint(1, limit), chance.randint(1, 6), chance.randint(1, 6)])
        return [*guess, *[_FILLERS[0]] * limit][: min(length, limit)]

    def spoil(self, response):
        if self._chance.random() < _LATE_STEPS:
            time.sleep(1.2 * TIMEOUT_MS / 1000)
        if self._chance.random() < _EMPTY_STEPS:
            response.draft_lens[:] = [0] * len(response.draft_lens)
            del response.tokens[:]


def compare(ours, plain, stubs, seed, bursts, tolerance=FLOAT32_TOLERANCE):
    """Asserts that every reply is the plain engine's. Returns counts of what the traffic made the engine do."""
    limits = ours.call(_limits)
    traffic = Traffic(seed, limits, plain.call(_encode, SOURCE))
    drafts = Drafts(seed)
    counts = Counter()
    with Scripted(drafts.draft, drafts.spoil).serving(stubs.engine_socket):
        eventually(lambda: ours.call(engines.is_connected))
        for burst in range(bursts):
            requests = traffic.burst()
            if versions.mixes_up_sampling_options(versions.installed_version()):
                requests = list(map(without_seed_or_allowed_tokens, requests))
            undisturbed = [dataclasses.replace(each, delay_steps=0, abort_after=None) for each in requests]
            references, _ = plain.call(_play, undisturbed, False)
            drafts.expect(requests, references)
            where = f"with AGSPEC_TEST_SEED={seed}, burst {burst}"
            try:
                replies, cached_tokens = ours.call(_play, requests, burst % 3 == 1)
            except Exception as error:
                raise AssertionError(f"{where} made the engine raise {error!r}: {requests}") from error
            for request, reply, reference in zip(requests, replies, references, strict=True):
                fault = logprob_fault(request, reply, reference, tolerance)
                # Where rounding is coarser than float32's, a near-tie may flip a token.
                if tolerance == FLOAT32_TOLERANCE:
                    fault = fault or token_fault(reply, reference)
                assert not fault, f"{where}: {fault}, in {request}"
                traffic.answered(request, reference.tokens)
                counts.update(requests=1, compared=len(gaps(reply, reference)), aborts=not reply.end)
            counts.update(cached_tokens=cached_tokens)
    return counts + Counter(ours.counts())


def _encode(llm, text):
    return llm.get_tokenizer().encode(text)


def _limits(llm):
    setup, config = engines.setup_of(llm), llm.llm_engine.vllm_config
    sizes = [*setup.graph_sizes, config.scheduler_config.max_num_batched_tokens]
    block_size = engines.core_of(llm).scheduler.block_size
    return Limits(setup.width, setup.drafter_depth, block_size, sizes, config.model_config.max_model_len)


def _play(llm, requests, is_crowded):
    """Returns the replies, and how many of the prompts' tokens came from the prefix cache.

    `is_crowded`: the cache has no free block for a part of the time, so that requests that grow are preempted.
    """
    engine, pool = llm.llm_engine, engines.core_of(llm).scheduler.kv_cache_manager.block_pool
    waiting = list(requests)
    replies, cached, taken = {}, {}, []
    steps = last_arrival = 0
    by_key = {str(request.number): request for request in requests}
    while waiting or engine.has_unfinished_requests():
        if is_crowded and steps % _CROWDING_PERIOD == _CROWDING_PERIOD // 3:
            taken = pool.get_new_blocks(pool.get_num_free_blocks())
        elif steps % _CROWDING_PERIOD == 0:
            pool.free_blocks(taken)
            taken = []
        while waiting and (last_arrival + waiting[0].delay_steps <= steps or not engine.has_unfinished_requests()):
            request = waiting.pop(0)
            last_arrival = steps
            engine.add_request(str(request.number), {"prompt_token_ids": list(request.prompt)}, _params(request))
        for output in engine.step():
            replies[output.request_id] = reply = _reply(output.outputs[0])
            cached[output.request_id] = output.num_cached_tokens
            abort_after = by_key[output.request_id].abort_after
            if abort_after and len(reply.tokens) >= abort_after and not output.finished:
                engine.abort_request([output.request_id])
        steps += 1
    engines.drain(llm)
    pool.free_blocks(taken)
    return [replies[key] for key in by_key], sum(cached.values())


def _params(request):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    options = dict(request.options)
    if "structured_outputs" in options:
        options["structured_outputs"] = StructuredOutputsParams(**options["structured_outputs"])
    return SamplingParams(**options)


def _reply(output):
    logprobs = [{token: each.logprob for token, each in step.items()} for step in output.logprobs or ()]
    end = f"{output.finish_reason} {output.stop_reason}" if output.finish_reason else ""
    return Reply(list(output.token_ids), logprobs, end)
