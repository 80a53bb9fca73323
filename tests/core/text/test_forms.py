import difflib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agspec_core.corpora.live import Corpus, Indexer
from agspec_core.text.forms import Form, forms_for, render
from harness import SOURCE
from harness.stepping import Rig

FILE_FORMS = Form.RAW, Form.SPACE, Form.MINUS, Form.ESCAPED


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (Form.RAW, 'é "a"\n\n\tb\n'),
        (Form.SPACE, ' é "a"\n \n \tb\n'),
        (Form.MINUS, '-é "a"\n-\n-\tb\n'),
        (Form.ESCAPED, r"é \"a\"\n\n\tb\n"),
    ],
)
def test_each_form(form, expected):
    assert render('é "a"\n\n\tb\n', form) == expected


@given(st.lists(st.text('a "\\\t\r\x0c\u2028é', max_size=6), min_size=1, max_size=5))
def test_minus_forms_are_what_a_real_diff_holds(lines):
    lines = [f"{line}\n" for line in lines]
    removed = "".join(list(difflib.unified_diff(lines, []))[3:])
    assert render("".join(lines), Form.MINUS) == removed


def test_a_missing_final_newline_stays_missing():
    assert render("a\nb", Form.MINUS) == "-a\n-b"
    assert render("", Form.MINUS) == ""


def test_a_session_gets_only_the_forms_it_needs():
    assert forms_for(diffs=False, json_tool_calls=False) == (Form.RAW,)
    assert forms_for(diffs=True, json_tool_calls=False) == (Form.RAW, Form.SPACE, Form.MINUS)
    assert forms_for(diffs=True, json_tool_calls=True) == (Form.RAW, Form.ESCAPED)


class TestCorpora:
    @pytest.fixture(autouse=True)
    def set_up(self, tokenizer):
        self.tokenizer = tokenizer
        self.rig = Rig(first_scale=8)
        corpora = Indexer(self.rig.session, tokenizer)
        self.add_file = lambda path, text: corpora.add_file(path, text, FILE_FORMS)
        self.add_tool_output = lambda text: corpora.add_tool_output(text, FILE_FORMS)

    def draft(self, context):
        return self.rig.propose(self.tokenizer.encode(context))

    def text(self, context):
        return self.tokenizer.decode(self.draft(context).tokens)

    @pytest.mark.parametrize("form", FILE_FORMS)
    def test_a_file_is_drafted_in_the_form_being_written(self, form):
        self.add_file("a.py", SOURCE)
        written, _, rest = render(SOURCE, form).partition(" ValueError")
        draft = self.draft(written)
        assert (draft.corpus, draft.form) == (Corpus.WORKSPACE, form)
        assert len(draft.tokens) > 10
        assert f" ValueError{rest}".startswith(self.tokenizer.decode(draft.tokens))

    def test_the_latest_version_wins_ties_even_when_it_is_an_old_one_again(self):
        for value in ("red", "blue", "red"):
            self.add_file("a.py", f"colour = {value}")
            assert self.text("colour =") == f" {value}"

    def test_the_first_file_opened_wins_ties_between_files(self):
        self.add_file("a.py", "colour = red")
        self.add_file("b.py", "colour = blue")
        self.add_file("c.py", "colour = red")
        assert self.text("colour =") == " red"

    def test_identical_content_is_indexed_once(self):
        self.add_file("a.py", SOURCE)
        self.add_tool_output("3 passed")
        count = self.rig.session.token_count()
        self.add_file("a.py", SOURCE)
        self.add_file("copy.py", SOURCE)
        self.add_tool_output("3 passed")
        assert self.rig.session.token_count() == count

    def test_a_numbered_view_joins_the_workspace(self):
        self.add_tool_output("".join(f"{n:6}\t{line}\n" for n, line in enumerate(SOURCE.splitlines(), 1)))
        assert self.draft("if not value").corpus == Corpus.WORKSPACE
        assert self.text("if not value").startswith(":\n        raise ValueError")
