"""The published policy by brute force: slow, short, and independent of the native code."""

import math
from collections import defaultdict

from hypothesis import reject

from agspec_core import _native
from agspec_core.corpora import Corpus


def longest_match(documents, context):
    """The longest suffix of `context` that occurs with a continuation, and its (document, offset)s."""
    lengths = defaultdict(list)
    for number, document in enumerate(documents):
        for offset in range(1, len(document)):
            length, limit = 0, min(offset, len(context), _native.MAX_MATCH)
            while length < limit and document[offset - 1 - length] == context[-1 - length]:
                length += 1
            lengths[length].append((number, offset))
    best = max(lengths, default=0)
    return best, lengths[best] if best else []


def largest_group(documents, occurrences):
    groups = defaultdict(list)
    for number, offset in occurrences:
        groups[tuple(documents[number][offset : offset + 3])].append((number, offset))
    return max(max(groups.values(), key=lambda group: (len(group), max(group))))


def choose(session, workspace, context):
    """Return (corpus, match length, continuation). `workspace` is in order of precedence."""
    session_len, in_session = longest_match(session, context)
    workspace_len, in_workspace = longest_match(workspace, context)
    if len(in_workspace if workspace_len > session_len else in_session) > _native.MAX_OCCURRENCES:
        reject()  # The index then chooses among a sample.
    if workspace_len > session_len:
        number, offset = min(in_workspace)
        return Corpus.WORKSPACE, workspace_len, workspace[number][offset:]
    if session_len:
        number, offset = largest_group(session, in_session)
        return Corpus.SESSION, session_len, session[number][offset:]
    return Corpus.NONE, 0, []


def wanted_len(scale, match_len, cap):
    return min(max(math.floor(scale * match_len + 0.5), 1), cap)


def next_scale(scale, settings, *, wanted, verified, accepted):
    rejected = accepted < verified
    if not verified or (not rejected and (verified < wanted or wanted == settings.cap)):
        return scale
    return max(_native.MIN_SCALE, scale + settings.rate * (1 - settings.break_even - rejected))
