import difflib
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agspec_core.text import diffs
from harness import ROOT

OLD = "one\ntwo\n\nthree\nfour\n"
NEW = "one\ntwo\n\n3\nfour\n"
BODY = " two\n \n-three\n+3\n four\n"
MODEL_DIFFS = ROOT.parent / "shared/traces/native/unified-diffs"


@pytest.mark.parametrize(
    "output",
    [
        f"diff --git a/a.py b/a.py\nindex 1..2 100644\n--- a/a.py\n+++ b/a.py\n@@ -2,4 +2,4 @@ one\n{BODY}",
        f"--- a.py\t2020-01-01\n+++ a.py\t2020-01-02\n@@ -90,77 +3,1 @@\n{BODY}",
        f"Here:\n```diff\n--- a.py\n+++ a.py\n@@ ... @@\n{BODY}```\n- a list\n",
        f"--- a.py\n+++ a.py\n@@ -2,4 +2,4 @@\n{BODY}\n\n".replace("\n \n", "\n\n"),
        f"--- a.py\n+++ a.py\n@@ -2,4 +2,4 @@\n{BODY}".replace("\n", "\r\n"),
        f"*** Begin Patch\n*** Update File: a.py\n@@ one\n{BODY}*** End Patch",
        f"*** Begin Patch\n*** Update File: a.py\n{BODY}*** End of File\n*** End Patch",
    ],
)
def test_a_diff_applies_whatever_its_counts_and_dressing(output):
    (change,) = diffs.changes_in(output)
    assert (change.old_path, change.path) == ("a.py", "a.py")
    assert diffs.apply(OLD, change) == NEW
    assert diffs.apply(NEW, change) == NEW
    assert diffs.apply(OLD.rstrip(), change) == NEW.rstrip()
    assert diffs.apply("something else\n", change) is None


def test_files_are_added_moved_and_deleted():
    codex = "*** Begin Patch\n*** Add File: n\n+x\n*** Delete File: d\n"
    codex += "*** Update File: a\n*** Move to: b\n-1\n+2\n*** End Patch"
    git = "--- /dev/null\n+++ b/n\n@@ -0,0 +1 @@\n+x\n--- a/d\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n"
    git += "--- a/a\n+++ b/b\n@@\n-1\n+2\n"
    for output in (codex, git):
        changes = diffs.changes_in(output)
        assert [(change.old_path, change.path) for change in changes] == [(None, "n"), ("d", None), ("a", "b")]
        assert changes[0].hunks[0].new == "x\n"


def test_the_line_number_chooses_between_equal_places():
    (change,) = diffs.changes_in("--- a\n+++ a\n@@ -3 +3 @@\n-x\n+y\n")
    assert diffs.apply("x\n.\nx\n", change) == "x\n.\ny\n"


def test_a_missing_final_newline_is_kept_apart():
    (change,) = diffs.changes_in("--- a\n+++ a\n@@ -1 +1 @@\n-x\n\\ No newline at end of file\n+y\n")
    assert diffs.apply("x", change) == "y\n"


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.data())
def test_a_real_diff_turns_the_old_text_into_the_new(changed, data):
    old = [f"\tline {number}\n" for number in range(len(changed))]
    new = []
    for line, change in zip(old, changed, strict=True):
        new += data.draw(st.sampled_from([[], [line, f"+{line}"], [f"-- {line}"]])) if change else [line]
    for change in diffs.changes_in("".join(difflib.unified_diff(old, new, "a", "a"))):
        assert diffs.apply("".join(old), change) == "".join(new)


@given(
    st.lists(
        st.sampled_from(
            [
                "--- a",
                "+++ b",
                "@@",
                "@@ -9",
                "+",
                "-",
                " ",
                "",
                "\\",
                "*** Update File: a",
                "\\ No newline at end of file",
            ]
        )
    )
)
def test_no_jumble_of_diff_lines_raises(lines):
    for change in diffs.changes_in("\n".join(["*** Begin Patch", *lines])):
        assert isinstance(diffs.apply(OLD, change), str | None)


@pytest.mark.skipif(not MODEL_DIFFS.exists(), reason="needs the recorded diffs")
def test_every_changed_line_of_the_model_written_diffs_is_read():
    (path,) = MODEL_DIFFS.iterdir()
    patches = [json.loads(line)["model_patch"] for line in gzip.decompress(path.read_bytes()).splitlines()]
    patches = list(filter(None, patches))
    assert len(patches) == 261
    for patch in patches:
        added = [line[1:] for line in patch.splitlines() if line.startswith("+") and not line.startswith("+++ ")]
        new = "".join(hunk.new for change in diffs.changes_in(patch) for hunk in change.hunks)
        assert set(added) <= set(new.splitlines())


@pytest.mark.parametrize(("quoted", "path"), [(r"k\303\244sten.py", "kästen.py"), (r"ä \"b\"\t\\.py", 'ä "b"\t\\.py')])
def test_a_path_that_git_quotes_is_read(quoted, path):
    (change,) = diffs.changes_in(f'--- "a/{quoted}"\n+++ "b/{quoted}"\t\n@@ -1 +1 @@\n-x\n+y\n')
    assert change.old_path == change.path == path


def test_thousands_of_hunks_apply_in_any_order_with_wrong_line_numbers():
    lines = [f"value_{number} = {number % 7}\n" for number in range(9000)]
    hunks = [
        f"@@ -1 +1 @@\n {lines[n]}-{lines[n + 1]}+{lines[n + 1].upper()} {lines[n + 2]}" for n in range(0, 8998, 2)
    ]
    (change,) = diffs.changes_in("--- a/a.py\n+++ b/a.py\n" + "".join(reversed(hunks)))
    expected = [line.upper() if number % 2 and number < 8998 else line for number, line in enumerate(lines)]
    assert diffs.apply("".join(lines), change) == "".join(expected)
