"""The example in docs/design.md is what the code does."""

from agspec_core import _native
from agspec_core.corpora.live import Indexer
from agspec_core.offline.replay.score import NO_DRAFT, verify
from agspec_core.policies import adaptive
from agspec_core.policies.cost import LOADED
from agspec_core.text.forms import Form, render
from agspec_core.text.token_traits import token_traits
from agspec_core.text.tokenizer import load_tokenizer
from harness import ROOT, SMOL

FILE = "def area(radius):\n    return 3.14 * radius * radius\n"
PROMPT = "Use math.pi in shapes.py."
REPLY = r'{"text": "def area(radius):\n    return math.pi * radius * radius\n"}'


def test_the_designs_tokens_and_drafts_are_the_real_ones():
    tokenizer, policy = load_tokenizer(SMOL), adaptive.policy(LOADED)
    policy.set_traits(*token_traits(tokenizer))
    index, batch = _native.LiveIndex(adaptive.INDEX), _native.Batch(policy)
    Indexer(index, tokenizer).add_file("shapes.py", FILE, [Form.RAW, Form.ESCAPED])
    batch.start(0, index, "main", tokenizer.encode(PROMPT))

    def spelt(tokens):
        return " ".join(f"`{tokenizer.decode([token]).replace(' ', '·')}`" for token in tokens)

    reply, rows, sent, last, steps = tokenizer.encode(REPLY).tolist(), [], 0, NO_DRAFT, 1
    while (end := sent + last.accepted + 1) < len(reply):
        row = {"offsets": [sent], "token_counts": [end - sent], "verified_lens": [last.drafted]}
        drafts = batch.step(request_ids=[0], max_draft_lens=[64], finished=[0], tokens=reply[sent:end], **row)
        last, steps = verify(drafts.tokens, reply, end), steps + 1
        if drafts.tokens:
            cells = spelt(reply[end - 1 : end]), drafts.match_lens[0], spelt(drafts.tokens), last.accepted
            rows.append("| {} | {} | {} | {} |".format(*cells))
        sent = end

    design = (ROOT / "docs/design.md").read_text()
    indexed = spelt(tokenizer.encode(render(FILE, Form.ESCAPED)))
    for passage in (FILE, PROMPT, REPLY, indexed, "\n".join(rows), f"{len(reply)} tokens take {steps} steps"):
        assert passage in design
    assert len(rows) > 3
