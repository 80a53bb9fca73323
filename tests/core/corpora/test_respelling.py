"""A copy is followed in any spelling, from any text. The spellings here are made up at random."""

import functools
import inspect
import json
import random
import shlex
import statistics
import textwrap
from dataclasses import dataclass

from agspec_core import _native
from agspec_core.corpora.live import Indexer
from agspec_core.offline.replay.player import RespellingBatch, decode
from agspec_core.policies import adaptive
from agspec_core.policies.cost import LIGHT
from agspec_core.text.token_traits import token_traits

CODE = [line for line in inspect.getsource(shlex.shlex).splitlines() if line.strip()]
CALL = "<tool_call>\n<function=edit>\n<parameter=old>\n{}</parameter>\n</function>\n</tool_call>"
ESCAPES = [
    {},
    {"\\": "\\\\", '"': '\\"', "\t": "\\t"},
    {"\\": "\\\\", "'": "\\'"},
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"},
    {"'": "''"},
    {"'": "%27", "%": "%25"},
]
GUTTERS = [
    "{line}",
    "{line}",
    "{number:4} | {line}",
    "{number}:{line}",
    "  {line}",
    "> {line}",
    "{line:120}",
    "{line}$",
]


@dataclass
class MadeUp:
    prefix: str
    ending: str
    indent: str
    escapes: dict[str, str]
    shown: str

    @classmethod
    def of(cls, chance):
        return cls(
            chance.choice(["", "", "+", "-", "> ", "# ", "  ", "| ", "~~"]),
            chance.choice(["\n", "\n", "\r\n", "\\n", "\\r\\n", " \\\n", "&#10;"]),
            chance.choice(["    ", "    ", "\t", "  "]),
            chance.choice(ESCAPES),
            chance.choice(GUTTERS),
        )

    def source(self, lines):
        return "".join(self.shown.format(number=number, line=line) + "\n" for number, line in enumerate(lines, 100))

    def copy(self, lines):
        written = ""
        for line in lines:
            levels, rest = divmod(len(line) - len(line.lstrip()), 4)
            text = self.indent * levels + " " * rest + line.lstrip()
            written += self.prefix + text.translate(str.maketrans(self.escapes)) + self.ending
        return written


@functools.cache
def frozen_policy(tokenizer):
    policy = adaptive.policy(LIGHT, frozen=True)
    policy.set_traits(*token_traits(tokenizer))
    return policy


class Agent:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.index = _native.LiveIndex(adaptive.INDEX)
        self.batch = RespellingBatch(frozen_policy(tokenizer), tokenizer)

    def steps(self, prompt, reply):
        self.batch.start(0, self.index, "", self.tokenizer.encode(prompt))
        return len(decode(self.batch, self.tokenizer.encode(reply).tolist()))


def two_copies(tokenizer, source, place, copies):
    agent = Agent(tokenizer)
    prompt = "You maintain a library.\n"
    if place == "prompt":
        prompt += source
    elif place == "file":
        Indexer(agent.index, tokenizer).add_file("a.py", source)
    elif place == "result":
        Indexer(agent.index, tokenizer).add_tool_output(source, ())
    else:
        agent.steps(prompt, source)
    return [agent.steps(f"{prompt}Copy part {number}.\n", CALL.format(copy)) for number, copy in enumerate(copies)]


def steps_of(tokenizer, seed):
    """For two copies of 30 lines each: the steps in a made-up spelling, and those of a plain copy."""
    chance = random.Random(seed)
    spelling = MadeUp.of(chance)
    place = chance.choice(["prompt", "file", "result", "reply"])
    starts = chance.sample([chance.randrange(40), 150 + chance.randrange(60)], 2)
    parts = [CODE[start : start + 30] for start in starts]
    plain = MadeUp("", "\n", "    ", {}, "{line}")
    return [two_copies(tokenizer, each.source(CODE), place, map(each.copy, parts)) for each in (spelling, plain)]


def test_made_up_spellings_cost_few_more_steps_than_plain_copies(tokenizer):
    """A copy that nothing follows takes over a hundred steps, and a plain one about 26, or 13 the second time."""
    runs = [steps_of(tokenizer, seed) for seed in range(40)]
    for number in (0, 1):
        ratios = [made_up[number] / plain[number] for made_up, plain in runs]
        assert statistics.median(ratios) <= 2
        assert max(ratios) < 4


def test_a_file_that_is_only_in_the_system_prompt_is_copied_into_json(tokenizer):
    source, part = "\n".join(CODE), "\n".join(CODE[20:50])
    (plain,) = two_copies(tokenizer, source, "prompt", [part])
    (escaped,) = two_copies(tokenizer, source, "prompt", [json.dumps(part)])
    assert escaped <= 2 * plain


def test_code_from_the_thinking_is_copied_into_a_json_call(tokenizer):
    part = "\n".join(CODE[20:50])
    thinking = f"<think>\n{part}\n</think>\n"
    before, plain, escaped = (
        Agent(tokenizer).steps("Write it.", thinking + each) for each in ("", part, json.dumps(part))
    )
    assert escaped - before <= 2 * (plain - before)


def test_an_earlier_json_call_is_copied_into_a_diff(tokenizer):
    """A copy is found by its words, so these lines are clear of the source's long run of `\\u` escapes."""
    source, part = "\n".join(CODE), "\n".join(CODE[50:80])
    (plain,) = two_copies(tokenizer, source, "reply", [part])
    (removed,) = two_copies(tokenizer, json.dumps(source), "reply", [textwrap.indent(part, "-")])
    assert removed <= 2 * plain


def test_a_plain_copy_with_edits_is_not_respelled(tokenizer):
    agent = Agent(tokenizer)
    source = "\n".join(CODE)
    reply = source.replace("token", "word").replace("== ", "!= ")
    agent.steps(source, reply)
    assert agent.index.token_count() == len(tokenizer.encode(source)) + len(tokenizer.encode(reply))
