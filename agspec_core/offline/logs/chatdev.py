"""Reads ChatDev 1's `.log` files. Each phase is a new chat between two roles."""

import re

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import Turn

_ENTRY = re.compile(r"^\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [A-Z]+\] ", re.MULTILINE)
_HEADING = r"([^:\n]+): \*\*(\[Start Chat\]|[^\n]+<->[^\n]+, turn \d+)\*\*"
_SIGN = re.compile(_ENTRY.pattern + _HEADING + r"\s+\[", re.MULTILINE)
# The system prompt in brackets belongs to the role spoken to, not to the speaker.
_MESSAGE = re.compile(_HEADING + r"\s+\[(.*?)\] *\n\n(.*)", re.DOTALL)
_MODEL = re.compile(r"\*\*model_type\*\* \| ModelType\.(\w+)")


def is_log(text: str) -> bool:
    return "**[Start Chat]**" in text and bool(_SIGN.search(text))


def parse(text: str, name: str) -> list[Trajectory]:
    model = _MODEL.search(text)
    conversation = Conversation(name, model[1] if model else "")
    chat: list[tuple[str, str]] = []
    system = ""
    for entry in _ENTRY.split(text):
        if message := _MESSAGE.match(entry):
            speaker, heading, next_system, said = message.groups()
            said = said.strip()
            if heading == "[Start Chat]":  # The phase's template wrote this message, not the model.
                chat = []
            else:
                turns = (Turn("assistant" if who == speaker else "user", words) for who, words in chat)
                conversation.resend([Turn("system", system), *turns], 0, speaker)  # With 0, the whole prompt is new.
                conversation.add(Turn("assistant", said), speaker)
            chat.append((speaker, said))
            system = next_system
        elif re.match(r".*(<->|\[Start.Chat\])", entry):
            conversation.unread.append("malformed message")
    return [conversation.finish()]
