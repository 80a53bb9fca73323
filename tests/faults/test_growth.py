"""Whatever reads users' text takes time in proportion to it. Only the ratio of two CPU times is judged."""

import contextlib
import functools
import gc
import json
import re
import tempfile
import time
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from agspec_adapters.http import identity
from agspec_adapters.scaffolds.run import partly_shown
from agspec_core import _native
from agspec_core.corpora.live import Indexer
from agspec_core.offline import logs
from agspec_core.offline.corpus_sources import secret_in
from agspec_core.policies import adaptive
from agspec_core.text.forms import Form
from agspec_core.text.tokenizer import load_tokenizer
from agspec_proto.chat.replies import ReplyReader
from agspec_proto.chat.requests import Request
from agspec_proto.chat.results import NewResults
from agspec_proto.files.screening import shows_secret
from agspec_proto.files.text import FileError, decode
from agspec_proto.lineage import inputs
from harness import SMOL

SMALL, FACTOR = 3000, 16
# Ordinary tokenizers would hide the rest. They are readers of their own.
BYTES = SimpleNamespace(encode=lambda text: array("I", list(text.encode()[::4])))
FILE_DIFF = "diff --git a/{0}.py b/{0}.py\n--- a/{0}.py\n+++ b/{0}.py\n@@ -1,2 +1,2 @@\n kept §\n-old §\n+new §\n"
# What the patterns and parsers look for. Each § becomes a running number.
FRAGMENTS = [
    *" \t\n\r0aA.-_/\\\"'`|:=,;$#<>[]{}()é",
    *("\\n", '\\"', "\\u00", "\x1b[", "\x1b]", "│", "→", "§", "§\t", "§: ", "a.py:§:", "§#ab|", '<line n="§">', "</a>"),
    *('{"a": ', '"a": "', "b'", "@@ -§ +§ @@\n", "--- a/a\n+++ b/a\n", "+a\n", "-a\n", " a\n", "*** Update File: §\n"),
    *("*** Begin Patch\n", "```bash\n", "```\n", "<output>", "<think>", "</think>", "Exit code: ", "Output:\n"),
    *(
        "git ",
        "--a ",
        "cat a",
        "&&",
        "1,2p;",
        "-----BEGIN ",
        "PRIVATE KEY-----",
        "password",
        "sk-",
        "eyJ",
        "://",
        "==> §.py <==\n",
    ),
    *("Request ", "] Received request a: prompt: '", "#### ", "> Tokens: ", "0123abcd-", "Aa1"),
    FILE_DIFF.format("a"),
    FILE_DIFF.format("§"),
]
fragments = st.lists(st.sampled_from(FRAGMENTS), max_size=3).map("".join)


def tool_output(text, command="", path=""):
    corpora = Indexer(_native.LiveIndex(adaptive.INDEX), BYTES)
    corpora.add_file("a.py", text, [Form.RAW], replaces=True)
    corpora.add_tool_output(text, [Form.RAW, Form.ESCAPED], command, path)


def command(text):
    tool_output(FILE_DIFF.format("a"), text)
    partly_shown(text, was_cut=True)


def exchange(messages):
    request, response = Request.of({"messages": messages}), ReplyReader()
    response.add({"id": messages[0]["content"], "choices": [{"message": messages[1]}]})
    return (
        inputs.hashes(request, ""),
        NewResults().take(*request.conversations),
    )


def chat(text):
    call = {"id": text, "function": {"name": text, "arguments": text}}
    roles = [("user", {}), ("assistant", {"tool_calls": [call]}), ("tool", {}), ("assistant", {}), ("user", {})]
    exchange([{"role": role, "content": text, **more} for role, more in roles])
    identity.identify({"x-session-id": text}, {"metadata": {"user_id": text}, "prompt_cache_key": text})


def many_messages(text):
    parts = [text[start : start + 30] for start in range(0, len(text), 30)]
    calls = [{"id": str(number), "function": {"name": "a", "arguments": part}} for number, part in enumerate(parts)]
    exchange(
        [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "tool_calls": calls},
            *({"role": "tool", "tool_call_id": str(number), "content": part} for number, part in enumerate(parts)),
            *({"role": role, "content": part} for part in parts for role in ("assistant", "user")),
            *({"type": "message", "role": "assistant", "content": part} for part in parts),
        ]
    )


def log(start, text):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(FileError):
        Path(folder, "log").write_text(start + text)
        logs.read(Path(folder, "log"))


def atif(text):
    step = {"source": "agent", "message": text, "observation": {"results": [{"content": text}]}}
    log("", json.dumps({"schema_version": "ATIF-v1.2", "steps": [step, step]}))


_tokenizer = functools.cache(load_tokenizer)
READERS = {
    "tool output": tool_output,
    "working tree's diff": lambda text: tool_output(text, "git diff"),
    "view": lambda text: tool_output(text, path="a.py"),
    "command": command,
    "path": lambda text: tool_output("a line\n", path=text),
    "chat": chat,
    "many messages": many_messages,
    "file": lambda text: (decode(text.encode() + b"\xff"), secret_in(text)),
    "screening": lambda text: shows_secret(text, text),
    "any log": functools.partial(log, ""),
    "aider's log": functools.partial(log, "# aider chat started at noon\n#### Go.\n"),
    "vLLM's log": functools.partial(log, "INFO [a.py:1] Received request a: prompt: 'Go.'\n"),
    "ATIF": atif,
    "Hugging Face's tokenizer": lambda text: _tokenizer(SMOL).encode(text),
    "tiktoken": lambda text: _tokenizer("tekken").encode(text),
}


def seconds(read, before, unit, after, chars):
    text = before + "".join(unit.replace("§", str(number)) for number in range(1, chars // len(unit) + 1)) + after
    gc.disable()  # Its passes depend on what other tests have left.
    try:
        started = time.process_time()
        read(text)
        return time.process_time() - started
    finally:
        gc.enable()


def is_linear(read, *shape, small=SMALL):
    """A square would take `FACTOR` times longer than a line. Noise gets a second chance."""
    return any(
        seconds(read, *shape, small * FACTOR) < 3 * FACTOR * seconds(read, *shape, small) + 0.05 for _ in range(2)
    )


@pytest.mark.parametrize("name", READERS)
@settings(max_examples=15, phases=[Phase.explicit, Phase.generate])
@given(fragments, fragments.filter(bool), fragments)
@example("| a |\n| b |\n| c |\n| d |\n| e |\n", " ", "x")
@example("", "commit §\n\n" + FILE_DIFF.format("a"), "")
def test_time_grows_with_the_text_and_no_faster(name, before, unit, after):
    assert is_linear(READERS[name], before, unit, after)


def test_a_square_is_noticed():
    assert not is_linear(re.compile(" *x").search, "", " ", "", small=1500)
