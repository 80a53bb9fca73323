"""Reads verl's dumps of rollouts. A row is a rendered prompt, and all the turns after it as one text."""

import re
from dataclasses import replace
from typing import Any

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import Turn, call_of, decoded, string_at, text_of
from agspec_proto.files.json_data import field

# Special tokens are left out as a rule, so only the roles' names and a result's tags mark what the model did not write.
_SPECIAL = re.compile(r"<\|(?:im_start|im_end|endoftext)\|>")
_OTHERS_TURN = re.compile(
    r"\n?(?:(?:user|tool)\n)?(?<![^\n>])((?:<tool_response>.*?(?:</tool_response>\s*|\Z))+)(?:assistant\n|assistant\Z)?"
    r"|\n?(?<![\w ])(?:user|tool|ipython)\n((?:(?!\nuser\n).)*?)"
    # A role's name that no assistant follows was only text. Group 3 matches there, so that no text is searched twice.
    r"(?:\n?(?<! )assistant\n|(?=\nuser\n|\n<tool_response>|\Z)())",
    re.DOTALL,
)
_RESULT = re.compile(r"<tool_response>\n?(.*?)\n?(?:</tool_response>|\Z)", re.DOTALL)
_CALL_TAG = re.compile(r"\n?<tool_call>")


def takes(entry: dict[str, Any]) -> bool:
    """Returns whether the row is verl's. Look-alike data sets have an `instruction`, or messages as JSON text."""
    has_texts = all(isinstance(entry.get(key), str) for key in ("input", "output")) and "instruction" not in entry
    is_scored = has_texts and entry.keys() & {"gts", "score", "step"} and isinstance(decoded(entry["input"]), str)
    return bool(is_scored) or entry.keys() >= {"gts", "step"}


def parse(entry: Any, name: str) -> list[Trajectory]:
    conversation = Conversation(name)
    conversation.add(Turn("user", text_of(field(entry, "input", str))))
    output = _SPECIAL.sub("", text_of(field(entry, "output", str)))
    turns = [turn for turn in _OTHERS_TURN.finditer(output) if turn[3] is None]
    reply_start = 0
    for turn in [*turns, None]:
        reply = output[reply_start : turn.start() if turn else len(output)]
        if reply.strip():
            conversation.add(_reply(reply))
        if turn:
            reply_start = turn.end()
            for result in _RESULT.findall(turn[1] or ""):
                conversation.add(Turn("tool", result))
            if turn[2]:
                conversation.add(Turn("user", turn[2]))
    # The log shows the model's own text, so its tool calls must not be rewritten in another model's format.
    return [replace(conversation.finish(), is_style_stated=True)]


def _reply(text: str) -> Turn:
    """Returns the reply. Calls in Hermes' format are parsed, as their strings are escaped. Other calls stay text."""
    said, *tagged = _CALL_TAG.split(text)
    calls = [decoded(each.rstrip().removesuffix("</tool_call>")) for each in tagged]
    if not all(string_at(call, "name") for call in calls):
        return Turn("assistant", text)
    return Turn(
        "assistant", said, [call_of(id="", name=call["name"], arguments=call.get("arguments")) for call in calls]
    )
