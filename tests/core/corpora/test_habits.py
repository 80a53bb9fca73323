"""A session's files are indexed in the spellings that its replies show."""

import inspect
import itertools
import json
import textwrap
from xml.sax.saxutils import escape

import pytest

from agspec_core import _native
from agspec_core.corpora.habits import Habits, Prior
from agspec_core.corpora.live import Indexer
from agspec_core.policies import adaptive
from agspec_core.policies.cost import LIGHT
from agspec_core.text.forms import Form, Spelling

FIRST, SECOND = inspect.getsource(textwrap.indent), inspect.getsource(textwrap.dedent)
FILE = inspect.getsource(textwrap)
RAW, ESCAPED = Spelling(Form.RAW), Spelling(Form.ESCAPED)


def in_json(text):
    return json.dumps(text)[1:-1]


def removed(text):
    return textwrap.indent(text, "-", lambda line: True)


def with_tabs(text):
    return "".join(
        "\t" * (n := (len(each) - len(each.lstrip(" "))) // 4) + each[4 * n :] for each in text.splitlines(True)
    )


# How the file is, and how the model writes a part of it.
HABITS = {
    "JSON": (FILE, in_json),
    "JSON twice": (FILE, lambda text: in_json(in_json(text))),
    "a diff": (FILE, removed),
    "a diff in a string in JSON": (FILE, lambda text: in_json(in_json(removed(text)))),
    "single quotes": (FILE, lambda text: repr(f'"{text}')[2:-1]),
    "spaces for tabs": (with_tabs(FILE), str),
    "spaces for tabs, in JSON": (with_tabs(FILE), in_json),
    "tabs for spaces": (FILE, with_tabs),
    "XML": (FILE.replace("\n", " # <>\n"), lambda text: escape(text.replace("\n", " # <>\n"))),
}


class Agent:
    def __init__(self, tokenizer, forms=(Form.RAW,), prior=None, file=FILE):
        self.index, self.habits, self.tokenizer = _native.LiveIndex(adaptive.INDEX), Habits(prior), tokenizer
        self.indexer = Indexer(self.index, tokenizer, habits=self.habits)
        self.indexer.add_file("a.py", file, forms)

    def knows(self, spell):
        """Whether it predicts nearly all of a copy. In another spelling it gets at most three quarters."""
        policy, tokens = adaptive.policy(LIGHT), self.tokenizer.encode(spell(SECOND))
        drafts = (policy.propose(self.index, tokens[end - 12 : end], "").tokens[:1] for end in range(12, len(tokens)))
        right = [draft == [token] for draft, token in zip(drafts, tokens[12:], strict=True)]
        return sum(right) > 0.85 * len(right)


@pytest.mark.parametrize("habit", HABITS)
def test_one_copy_teaches_the_spelling_of_the_next(tokenizer, habit):
    file, spell = HABITS[habit]
    agent = Agent(tokenizer, file=file)
    assert not agent.knows(spell)
    agent.indexer.note_reply(f"I will change this:\n{spell(FIRST)}")
    assert agent.knows(spell)


def test_a_recent_output_gets_the_new_spelling_too(tokenizer):
    agent = Agent(tokenizer, file="")
    agent.indexer.add_tool_output(FILE, [Form.RAW], "make")
    assert not agent.knows(in_json)
    agent.indexer.note_reply(in_json(FIRST))
    assert agent.knows(in_json)


def test_earlier_files_get_a_form_that_a_sender_names_later(tokenizer):
    """As when `wrap` has sent a folder, and only then does Codex offer `apply_patch`."""
    agent = Agent(tokenizer)
    agent.indexer.add_tool_output("Done.", [Form.RAW, Form.SPACE, Form.MINUS])
    assert agent.knows(removed)


@pytest.mark.parametrize(
    ("reply", "added"),
    [
        (json.dumps({"keystrokes": "ls\n"}), {ESCAPED}),
        (json.dumps({"edits": json.dumps([{"old": "a\n"}])}), {Spelling(Form.ESCAPED, literal="json")}),
        ("*** Begin Patch\n*** Update File: a.py\n", {Spelling(Form.SPACE), Spelling(Form.MINUS)}),
        (in_json("--- a\n@@ -1 +1 @@\n"), {Spelling(Form.ESCAPED_SPACE), Spelling(Form.ESCAPED_MINUS)}),
        ('print("one\\n", {"a": "b"})\n', set()),
        (f"As it says:\n{FIRST}", set()),
    ],
)
def test_some_spellings_show_before_anything_is_copied(reply, added):
    habits = Habits()
    habits.note(reply, [FILE])
    assert set(habits.spellings) - {RAW} == added


def test_a_guess_that_is_never_used_is_dropped_and_comes_back_when_it_is(tokenizer):
    agent = Agent(tokenizer, [Form.RAW, Form.ESCAPED])
    both = agent.index.token_count()
    for reply in itertools.chain(["Let me think."] * 20, [FIRST] * 7):
        agent.indexer.note_reply(reply)
    assert ESCAPED in agent.habits.spellings
    agent.indexer.note_reply(FIRST)
    agent.indexer.add_file("a.py", FILE, [Form.RAW, Form.ESCAPED])
    agent.index.compact()
    assert agent.index.token_count() < both / 2
    agent.indexer.note_reply(in_json(FIRST))
    assert agent.knows(in_json)


def test_a_new_session_starts_with_what_most_recent_ones_used():
    prior = Prior()
    for spell, expected in ((in_json, {RAW, ESCAPED}), (str, {RAW, ESCAPED}), (str, {RAW})):
        Habits(prior).note(spell(FIRST), [FILE])
        assert set(Habits(prior).spellings) == expected
