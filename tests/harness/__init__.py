"""What the tests share."""

import socket
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SOURCE = '''\
def parse_header(line):
    """Split a "Name: value" line."""
    name, _, value = line.partition(":")
    if not value:
        raise ValueError("a header needs a colon")
    return name.strip().lower(), value.strip()
'''


def smol_revision():
    """The commit of the files that the hub serves. A mirror may name a later one, which vLLM then cannot list."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(SMOL, "config.json")).parent.name


def about(topic):
    """The start of a sentence. The default policy drafts little after a short match."""
    return f"The {topic} is the subject of this line, and what everybody knows about the {topic} is"


def eventually(check, timeout_s=20):
    """Return the first true result of `check`. The time-out only bounds a failing test."""
    deadline = time.monotonic() + timeout_s
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
