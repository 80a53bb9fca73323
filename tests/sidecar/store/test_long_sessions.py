"""Edits, reverts, deletions, evictions and restarts, against a model of what must be draftable."""

import inspect
import random
import textwrap
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from agspec_core.policies import adaptive
from agspec_core.policies.cost import LIGHT
from agspec_core.text import pieces
from agspec_core.text.forms import Form, render
from agspec_core.text.tokenizer import load_tokenizer
from agspec_sidecar.store.text_store import Event, TextStore
from harness import SMOL
from harness.stepping import tokens

FORMS = Form.RAW, Form.ESCAPED
PATHS, LINES = st.sampled_from(["a.py", "b.py", "c.py"]), 120
WORDS = ["red", "green", "blue", "cyan", "pink", "gold", "grey", "lime", "navy", "plum", "rose", "sand", "teal", "wine"]


def words(seed, count):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def line(key, version):
    """Its start names it, and its end tells its version."""
    return f"{words(key, 9)} = {WORDS[version % len(WORDS)]} {words(f'{key} {version}', 3)}\n"


def text_of(lines):
    return "".join(line(*each) for each in lines)


def lasting_store():
    store = TextStore(adaptive.INDEX, Counter())
    store.is_lasting = True
    return store


class Rig:
    def __init__(self):
        self.tokenizer = load_tokenizer(SMOL)
        self.policy = adaptive.policy(LIGHT, frozen=True)
        self.store = lasting_store()

    def send(self, kind, path, text=""):
        self.store.keep(Event(kind, text, path), FORMS)
        self.store.index_pending(self.tokenizer)

    def draft(self, context):
        return self.tokenizer.decode(self.policy.propose(self.store.index, self.tokenizer.encode(context), "").tokens)


class Files(Rig, RuleBasedStateMachine):
    def __init__(self):
        RuleBasedStateMachine.__init__(self)
        Rig.__init__(self)
        self.current, self.versions, self.touched, self.clock = {}, {}, [], 0

    def save(self, path, lines):
        self.current[path] = lines
        self.versions.setdefault(path, []).append(lines)
        self.send("file_edited", path, text_of(lines))

    @rule(path=PATHS, at=st.integers(1, LINES - 1), kind=st.sampled_from(["change", "insert", "rewrite"]))
    def edit(self, path, at, kind):
        lines = list(self.current.get(path) or [(f"{path}{number}", 0) for number in range(LINES)])
        self.clock += 1
        if kind == "insert":
            lines.insert(at, (f"new {self.clock}", 0))
        else:
            lines[at:] = [(key, version + (kind == "rewrite" or not n)) for n, (key, version) in enumerate(lines[at:])]
        self.touched = [*self.touched[-3:], (path, lines[at][0])]
        self.save(path, lines)

    @precondition(lambda self: self.versions)
    @rule(data=st.data())
    def revert(self, data):
        path = data.draw(st.sampled_from(sorted(self.versions)))
        self.save(path, data.draw(st.sampled_from(self.versions[path])))

    @rule(path=PATHS)
    def delete(self, path):
        self.current.pop(path, None)
        self.send("file_deleted", path)

    @rule()
    def evict(self):
        assert self.store.evict()
        assert self.store.token_count == 0
        self.store.index_pending(self.tokenizer)

    @rule()
    def shed(self):
        assert self.store.shed(1 << 30)

    @rule()
    def restart(self):
        """An adapter sends its files again."""
        self.store = lasting_store()
        for path, lines in self.current.items():
            self.send("file_opened", path, text_of(lines))

    @invariant()
    def current_lines_are_drafted_and_no_others(self):
        for path, key in [*self.touched, *((path, f"{path}{n}") for path in self.versions for n in (1, 60, 119))]:
            lines = self.current.get(path, [])
            at = next((number for number, each in enumerate(lines) if each[0] == key), None)
            if at is not None:
                context, _, rest = text_of(lines[at - 1 : at + 1]).rpartition(" =")
                assert self.draft(f"{context} =").split()[:1] == rest.split()[:1]
            else:
                found = self.policy.propose(self.store.index, self.tokenizer.encode(f"{words(key, 9)} ="), "")
                assert found.match_len < 9

    @invariant()
    def dead_text_is_bounded(self):
        live = sum(
            len(self.tokenizer.encode(render(text_of(each), f))) for each in self.current.values() for f in FORMS
        )
        assert self.store.token_count <= 1.7 * live + 17_000


TestFiles = Files.TestCase
TestFiles.settings = settings(max_examples=15, stateful_step_count=25)


@pytest.fixture
def rig():
    return Rig()


def test_an_append_indexes_only_the_end(rig):
    lines = [(number, 0) for number in range(4000)]
    rig.send("file_edited", "log", text_of(lines))
    before = rig.store.token_count
    rig.send("file_edited", "log", text_of([*lines, ("more", 0)]))
    assert 0 < rig.store.token_count - before < before / 20


def test_a_file_that_is_shown_again_and_again_is_held_once(rig):
    lines = [(number, 0) for number in range(400)]
    rig.send("file_opened", "a.py", text_of(lines))
    before = rig.store.token_count
    for number in range(1, 100):
        lines[number * 4] = number * 4, 1
        rig.send("file_opened", "a.py", text_of(lines))
    assert rig.store.token_count < 1.5 * before + 17_000


def test_an_untouched_file_outlives_the_edits_of_its_copy(rig):
    lines = [(number, 0) for number in range(30)]
    rig.send("file_opened", "a.py", text_of(lines))
    for number in range(60):
        rig.send("file_edited", "copy.py", text_of([(f"top {number}", 0), *lines[20:]]))
    rig.send("file_deleted", "copy.py")
    context, _, rest = text_of(lines[20:23]).rpartition(" =")
    assert rig.draft(f"{context} =").split()[:1] == rest.split()[:1]


@pytest.mark.parametrize(("kind", "version"), [("file_edited", 1), ("file_opened", 0)])
def test_only_an_edit_overrules_the_prompt(rig, kind, version):
    old, new = [(number, 0) for number in range(6)], [(number, int(number == 5)) for number in range(6)]
    for number in range(8):  # Enough quotes to outvote the file, each too short to be known as resent.
        rig.store.index.add_tool_output(rig.tokenizer.encode(f"{text_of(old[-1:])}{number}"), 0)
    rig.send(kind, "a.py", text_of(new))
    assert rig.draft(text_of(old[-1:]).rpartition(" =")[0] + " =").split()[:1] == [WORDS[version]]


def test_a_full_session_sheds_its_oldest_files_and_outputs(rig):
    outputs = [tokens(random.Random(number).sample(range(9000, 40_000), 2000)) for number in range(20)]
    for number, output in enumerate(outputs):
        rig.send("file_opened", f"{number}.py", text_of([(f"{number} {n}", 0) for n in range(100)]))
        rig.store.index.add_tool_output(output, 0)
    room = rig.store.bytes // 2
    assert rig.store.shed(room)
    assert rig.store.bytes < room

    def longest(context):
        return rig.policy.propose(rig.store.index, context, "").match_len

    files = [rig.tokenizer.encode(text_of([(f"{number} {n}", 0) for n in range(3)])) for number in (0, 19)]
    assert [longest(each) >= 20 for each in (outputs[0][:30], files[0], outputs[-1][:30], files[1])] == [0, 0, 1, 1]


def test_a_second_eviction_takes_the_files_and_says_so(rig):
    rig.send("file_opened", "a.py", line("a", 0))
    epoch = rig.store.epoch
    assert rig.store.evict() and (rig.store.is_dormant, rig.store.epoch) == (True, epoch)
    assert rig.store.evict() and rig.store.bytes == 0
    assert rig.store.epoch != epoch


@pytest.mark.parametrize("form", Form)
@pytest.mark.parametrize("name", [SMOL, "tekken"])
def test_a_files_pieces_have_its_tokens(form, name):
    text, encode = inspect.getsource(textwrap), load_tokenizer(name).encode
    parts = pieces.split(text)
    assert len(parts) > 5
    rendered = [render(part, form, starts_line=n == 0, is_last=n == len(parts) - 1) for n, part in enumerate(parts)]
    assert [token for each in rendered for token in encode(each)] == list(encode(render(text, form)))
