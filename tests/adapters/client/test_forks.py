"""An agent may fork at any moment. Its child keeps none of our threads, and every lock that they held."""

import subprocess
import sys

import pytest

from harness import about, recording_app

AGENT = """
import contextlib, multiprocessing, os, queue, subprocess, sys, threading, time
from agspec_adapters import Session

def fork(work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(40)
    assert child.exitcode == 0
"""


def run_agent(program):
    subprocess.run([sys.executable, "-c", AGENT + program], check=True, timeout=120)


@pytest.mark.parametrize("way", ["socket", "url"])
def test_a_fork_while_our_threads_import_leaves_the_child_able_to(folder, tokenizer, way):
    with recording_app.replica(folder / "server", tokenizer) as app:
        by_url = {"socket": str(folder / "nobody.sock"), "url": app.url.replace("127.0.0.1", "localhost")}
        options = by_url if way == "url" else {"socket": str(app.sidecar.socket)}
        run_agent(f"""
imports = queue.SimpleQueue()

def pause_in_imports(event, _):
    if event == "exec" and threading.current_thread().daemon and not multiprocessing.parent_process():
        if imports.empty():
            imports.put(None)
            time.sleep(0.05)

def work():
    with Session(**{options!r}) as own:
        own.open_file("b.py", "text")
        assert own.wait_indexed(30)

sys.addaudithook(pause_in_imports)
session = Session(**{options!r})
with contextlib.suppress(queue.Empty):
    while imports.get(timeout=0.5) is None:
        fork(work)
subprocess.run("true", preexec_fn=os.setsid, check=True)
fork(work)
assert session.wait_indexed(30) and not session.failures and "grpc" not in sys.modules
""")


def test_a_child_adds_to_the_session_that_it_inherits_and_leaves_it_open(sidecar, folder):
    run_agent(f"""
session = Session({str(sidecar.socket)!r})
assert session.wait_indexed(30)
is_held, is_forked = threading.Event(), threading.Event()

def hold():
    with session._sender._changed:
        is_held.set()
        is_forked.wait()

def work():
    session.open_file("b.txt", {about("colour") + " red"!r})
    assert session.wait_indexed(30)
    session.close()
    session._sender.join(30)

threading.Thread(target=hold, daemon=True).start()
is_held.wait()
fork(work)
with open({str(folder / "secret")!r}, "w") as file:
    file.write(session.secret)
os._exit(0)
""")
    assert sidecar.draft((folder / "secret").read_text(), about("colour")).text == " red"
