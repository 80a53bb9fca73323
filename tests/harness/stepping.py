"""Drives the native step one request at a time."""

import itertools
from array import array

from agspec_core import _native
from agspec_core.corpora.global_corpus import corpus_in_memory
from agspec_core.policies.paper import PaperSettings

SUFFIX_INDEXES = [_native.IndexKind.sam, _native.IndexKind.suffix]


def tokens(values):
    return array("I", values)


class Rig:
    def __init__(self, index_kind=_native.IndexKind.sam, corpus=None, **settings):
        self.settings = PaperSettings(**settings)
        self.policy = self.settings.policy(corpus_in_memory(map(tokens, corpus)) if corpus else None)
        self.batch = _native.Batch(self.policy)
        self.session = _native.LiveIndex(index_kind)
        self.offsets = {}
        self._ids = itertools.count()
        self._files = itertools.count()

    def add_file(self, values):
        self.session.add_file(tokens(values), 0, next(self._files), 0)

    def start(self, prompt, role="main", session=None):
        request = next(self._ids)
        self.batch.start(request, session or self.session, role, tokens(prompt))
        self.offsets[request] = 0
        return request

    def step(self, request, written, verified=0, limit=128, finished=False):
        drafts = self.batch.step(
            request_ids=[request],
            offsets=[self.offsets[request]],
            token_counts=[len(written)],
            verified_lens=[verified],
            max_draft_lens=[limit],
            finished=[int(finished)],
            tokens=list(written),
        )
        self.offsets[request] += len(written)
        return drafts

    def propose(self, context):
        return self.policy.propose(self.session, tokens(context), "main")

    def scale(self, role="main"):
        return self.policy.roles()[role].scale
