import asyncio
import subprocess

import pytest

from agspec_adapters.scaffolds import patches
from agspec_adapters.scaffolds.destination import is_own
from agspec_adapters.scaffolds.run import Run, partly_shown
from agspec_proto.settings import Settings
from harness import SOURCE, eventually


@pytest.mark.parametrize(
    ("command", "paths"),
    [
        ("sed -n '1,20p' a.py", ["a.py"]),
        ("cd /src && nl -ba 'my file.py' 2>&1 | sed -n 5,9p", ["/src/my file.py"]),
        ("head -n 5 a.py; cd b && tail -3 c.py", ["a.py", "b/c.py"]),
        ("cat a.py", []),
        ("pytest | tail -n 20", []),
        ("head -n 5 a.py > b.py", []),
        ("sed -i s/a/b/ a.py", []),
        ("head *.py", []),
        ("head 'a.py", []),
    ],
)
def test_files_that_a_command_shows_in_part(command, paths):
    assert partly_shown(command, was_cut=False) == paths


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        *((each, True) for each in ("127.0.0.1:8000", "[::1]", "10.2.3.4", "gpu-3", "vllm.ns.svc", "LLM.example.com")),
        *((each, False) for each in ("api.example.org", "8.8.8.8", "localhost@example.org", "llm.example.com.org", "")),
    ],
)
def test_a_server_is_the_users_own_if_it_is_private_or_named(host, expected):
    assert is_own(f"http://{host}/v1", Settings({"servers": "other.example.com, llm.example.com"})) == expected


def test_the_rest_of_a_file_comes_through_the_sandbox(sidecar, folder):
    (folder / "it's.py").write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-16"))
    with Run(lambda command: subprocess.getoutput(f"echo a banner; {command}"), socket=sidecar.socket) as run:
        for name in ("missing.py", '"it\'s.py"'):
            run.command_ran(f"head -1 {name}", "\x1b[1mdef\x1b[0m", succeeded=True, folder=str(folder))
        assert run.wait_indexed()
        eventually(
            lambda: sidecar.draft(run.secret, SOURCE.partition(" not value")[0]).text.startswith(" not value:\n")
        )


@pytest.mark.parametrize("patch", [patches.before, patches.after, patches.at_end])
def test_our_errors_stay_with_us_and_the_scaffolds_pass_through(patch):
    class Scaffold:
        def divide(self, by):
            return 6 / by

    patch(Scaffold, "divide", lambda *_, **__: {}["ours"])
    patch(Scaffold, "renamed", print)
    assert Scaffold().divide(by=2) == 3
    with pytest.raises(ZeroDivisionError):
        Scaffold().divide(0)


def test_a_role_lasts_for_one_call():
    class Scaffold:
        def now(self):
            return patches.role.get()

        async def later(self):
            await asyncio.sleep(0)
            return patches.role.get()

    for name in ("now", "later"):
        patches.as_role(Scaffold, name, name)
    assert (Scaffold().now(), asyncio.run(Scaffold().later()), patches.role.get()) == ("now", "later", "")
