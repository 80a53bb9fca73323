"""The files that a session holds follow its diffs and the disk."""

import os
import subprocess
from collections import Counter

import pytest

from agspec_adapters import Session
from agspec_proto.v1 import engine_pb2
from agspec_sidecar.watch import disk
from agspec_sidecar.watch.watcher import Watcher
from harness import SOURCE, eventually
from harness.sidecars import in_process

TAIL = "def favourite_colour():\n    # The one that the design team chose.\n    return"


def version(colour):
    return f"{SOURCE}{TAIL} {colour}\n"


@pytest.fixture
def root(folder):
    (folder / "root/src").mkdir(parents=True)
    return folder / "root"


@pytest.fixture
def sidecar(folder, root, tokenizer):
    with in_process(folder, tokenizer, watch=[root]) as running:
        yield running


@pytest.fixture
def session(sidecar):
    with Session(sidecar.socket, tool_call_format="raw") as opened:
        assert opened.wait_indexed()
        yield opened


@pytest.fixture
def colour(sidecar, session):
    def drafted(context=TAIL):
        assert session.wait_indexed()
        draft = sidecar.draft(session.secret, context)
        return draft.text.split()[0] if draft.match_len > 8 and draft.corpus == engine_pb2.CORPUS_WORKSPACE else None

    return drafted


@pytest.fixture
def path(root, session, colour):
    """The agent has seen only the top of this file."""
    (root / "src/a.py").write_text(version("red"))
    session.open_file("src/a.py", SOURCE)
    eventually(lambda: colour() == "red")
    return root / "src/a.py"


def test_edits_are_followed_even_back_to_an_old_version(path, colour):
    for name in ("blue", "red", "green"):
        path.write_text(version(name))
        eventually(lambda name=name: colour() == name)


def test_a_save_by_rename_is_followed(path, colour):
    for name in ("blue", "green"):
        path.with_suffix(".tmp").write_text(version(name))
        path.rename(path.with_suffix(".bak"))
        path.with_suffix(".tmp").rename(path)
        eventually(lambda name=name: colour() == name)


def test_a_deleted_file_gives_no_drafts_until_it_is_back(path, colour):
    path.unlink()
    path.parent.rmdir()
    eventually(lambda: colour() is None)
    path.parent.mkdir()
    path.write_text(version("red"))
    eventually(lambda: colour() == "red")


def test_a_checkout_ends_in_the_right_version(root, path, sidecar, colour):
    def git(command):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *command.split()], cwd=root, check=True, capture_output=True)

    git("init")
    for name in ("red", "blue"):
        path.write_text(version(name))
        for number in range(300):
            (root / f"src/{number}.txt").write_text(name)
        for command in ("add .", f"commit -m {name}", f"tag {name}"):
            git(command)
    for name in ("red", "blue", "red"):
        git(f"checkout {name}")
    eventually(lambda: colour() == "red")
    assert sidecar.status().indexed_tokens < 400  # Two versions of one file, and none of the others.


def test_a_file_is_read_only_for_a_client_that_has_seen_it(root, session, path, colour, sidecar):
    (root / "b.py").write_text(f"import os\n\n{'x = 1'}\n{TAIL.replace('colour', 'fruit')} plum\n")
    for shown in ("", "import os", SOURCE):
        session.open_file(root / "b.py", shown)
    path.write_text(version("blue"))
    eventually(lambda: colour() == "blue")  # So the watcher has caught up.
    assert colour(TAIL.replace("colour", "fruit")) != "plum"


def test_no_path_or_link_leads_out_of_the_roots(folder, root, session, path, colour, sidecar):
    outside = folder / "outside.py"
    outside.write_text(version("gold"))
    (root / "link.py").symlink_to(outside)
    (root / "linked").symlink_to(folder)
    for name in ("../outside.py", outside, "link.py", "linked/outside.py", "src/../../outside.py", "nul\0"):
        session.open_file(name, SOURCE)
    assert colour() == "red"
    path.unlink()
    path.symlink_to(outside)
    eventually(lambda: sidecar.status().skipped_files["outside roots"])
    eventually(lambda: colour() is None)


def test_binary_oversized_and_secret_files_are_skipped_and_counted(root, session, sidecar):
    (root / "large.py").write_text(SOURCE + "#" * disk.MAX_FILE_BYTES)
    session.open_file(".env", "PASSWORD=hunter2")
    session.tool_output("PASSWORD=hunter2", command="cat .env")
    session.open_file("a.bin", "\0\1")
    assert session.wait_indexed()
    assert sidecar.status().indexed_tokens == 0
    session.open_file("large.py", SOURCE)
    assert session.wait_indexed()
    assert dict(sidecar.status().skipped_files) == {"secret": 1, "binary": 1, "oversized": 1}


def test_a_pipe_is_never_opened(root):
    os.mkfifo(root / "pipe")
    with pytest.raises(disk.SkippedError):
        disk.read_text(root / "pipe", [root])


GERMAN = "# Die Größe wird später geprüft, weil sie sich noch ändern könnte.\n\tsize = 1"
JAPANESE = "# この関数はファイルの大きさを調べて、結果を呼び出し元に返します。設定は変更されません。\n\tsize = 1"


@pytest.mark.parametrize(
    ("text", "encoding", "newline"),
    [
        (GERMAN, "utf-8", "\r\n"),
        (GERMAN, "utf-8-sig", "\n"),
        ("BOX = '┌─┬┐│├┼┤└┴┘═║╒╓╔╕╖╗' + '░▒▓█' * 9\n\tsize = 1", "utf-8", "\n"),
        ("ACCENTS = 'ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÐÑÒÓÔÕÖØÙÚÛÜÝÞß'\n\tsize = 1", "utf-8", "\n"),
        (GERMAN, "utf-16", "\r\n"),
        (GERMAN, "cp1252", "\n"),
        (JAPANESE, "shift_jis", "\n"),
    ],
)
def test_text_arrives_as_the_model_would_see_it(root, text, encoding, newline):
    (root / "a.py").write_bytes(text.replace("\n", newline).encode(encoding))
    watcher, texts = Watcher([root], Counter()), []
    watcher.follow("owner", "a.py", text, texts.append)
    assert eventually(lambda: texts) == [text]
    watcher.stop()


def test_tabs_are_expanded_for_a_viewer_that_expands_them(root):
    (root / "a.py").write_text(GERMAN)
    watcher, texts = Watcher([root], Counter()), []
    watcher.follow("owner", "a.py", GERMAN.expandtabs(), texts.append)
    assert eventually(lambda: texts) == [GERMAN.expandtabs()]
    watcher.stop()


@pytest.mark.parametrize(
    "diff", ["--- a/b.py\n+++ b/b.py\n@@ -1,99 +1,99 @@\n{}", "*** Begin Patch\n*** Update File: b.py\n{}*** End Patch"]
)
def test_a_diff_updates_the_file_that_is_held(session, colour, diff):
    session.open_file("/sandbox/b.py", version("red"))
    session.tool_output(diff.format("-    return red\n+    return blue\n"))
    assert colour() == "blue"
    session.tool_output("--- a/b.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n")
    assert colour() is None


@pytest.mark.parametrize(
    ("command", "now"),
    [
        *((each, "blue") for each in ("git diff", "cd x && git --no-pager diff HEAD -- b.py", "git diff main b.py")),
        *((each, "red") for each in ("git diff main..other", "git diff main other", "git diff -R", "git show 4f2a")),
        *((each, "red") for each in ("git stash show -p", "git log -p", "cat fix.patch", "gh pr diff 7", "")),
    ],
)
def test_only_a_diff_of_the_working_tree_replaces_the_file(session, colour, command, now):
    session.edit_file("b.py", version("red"))
    diff = "diff --git a/b.py b/b.py\n--- a/b.py\n+++ b/b.py\n@@ -9 +9 @@\n-    return red\n+    return blue\n"
    session.tool_output(diff, command=command)
    assert colour() == now


def test_a_diff_of_an_unknown_file_is_indexed_as_that_file(session, colour):
    session.tool_output(
        "--- /dev/null\n+++ b/c.py\n@@\n" + "".join(f"+{line}\n" for line in version("pink").splitlines())
    )
    assert colour() == "pink"


def test_deleting_one_of_two_equal_files_keeps_the_text(session, colour):
    for name in ("a.txt", "b.txt"):
        session.open_file(name, version("red"))
    session.delete_file("a.txt")
    assert colour() == "red"
    session.delete_file("b.txt")
    assert colour() is None
