"""Reads SWE-agent's `.traj` files, with function calls or in the older thought and action form."""

import itertools
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from agspec_core.offline.logs.conversation import Conversation
from agspec_core.offline.trajectory import Trajectory
from agspec_proto.chat.turns import MessageError, Turn, decoded, list_at, string_at, text_of, turns_in
from agspec_proto.files.json_data import SchemaError, field


class _StepsWithoutAction(NamedTuple):
    retries: dict[int, list[Turn]]
    """Each malformed reply and the complaint about it are listed under the number of good replies before them."""
    notices: set[str]
    """SWE-agent wrote these exit notices in the model's name."""


def takes(entry: dict[str, Any]) -> bool:
    """Returns whether a file's JSON is in this format."""
    return "history" in entry or any(
        isinstance(each, dict) and "history" in each for each in list_at(entry, "attempts")
    )


def parse(entry: Any, name: str) -> list[Trajectory]:
    """Returns a session for each attempt of the retry agent. A finished file's top level only repeats the best one."""
    attempts = field(entry, "attempts", list, [])
    return [_attempt(each, f"{name}#{number}") for number, each in enumerate(attempts, 1)] or [_attempt(entry, name)]


def _attempt(entry: Any, name: str) -> Trajectory:
    history = field(entry, "history", list)
    conversation = Conversation(name, string_at(decoded(entry.get("replay_config")), "agent", "model", "name"))
    retries, notices = _steps_without_action(field(entry, "trajectory", list, []))
    replies = 0
    for number, message in enumerate(history, 1):
        try:
            for turn in turns_in(message):
                if message.get("is_demo"):
                    conversation.add(Turn("system", turn.text))
                elif turn.role != "assistant":
                    conversation.add(replace(turn, role="tool") if replies and turn.role else turn)
                else:
                    for retry in retries.pop(replies, []):
                        conversation.add(retry)
                    replies += 1
                    if turn.text not in notices:
                        conversation.add(turn)
        except (SchemaError, MessageError) as error:
            raise SchemaError(f"history message {number}: {error}") from error
    for retry in retries.pop(replies, []):
        conversation.add(retry)
    return conversation.finish()


def _steps_without_action(steps: list[Any]) -> _StepsWithoutAction:
    """Returns the malformed replies, which `history` omits, and the exit notices, which it holds as replies."""
    retries: dict[int, list[Turn]] = defaultdict(list)
    notices = set()
    good = 0
    padded: list[Any] = [*steps, {}]
    for step, following in itertools.pairwise(padded):
        query = field(step, "query", list, [])
        response = text_of(step.get("response"))
        if "query" in step and not any(query):
            notices.add(response)
        elif step.get("action") or "query" not in step:
            good += 1
        else:
            complaint = (field(following, "query", list, []) or [{}])[-1]
            is_complaint = string_at(complaint, "role") == "user"
            retries[good] += [Turn("assistant", response), Turn("system", text_of(complaint) if is_complaint else "")]
    return _StepsWithoutAction(retries, notices - {""})
