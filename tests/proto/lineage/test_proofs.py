import copy
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agspec_proto.chat.replies import ReplyReader
from agspec_proto.chat.requests import Request
from agspec_proto.lineage import claims, proofs
from agspec_proto.lineage.offers import Offers

START = [{"role": "system", "content": "You are an agent."}, {"role": "user", "content": "Fix it."}]


def reply(kind, number, chance):
    if kind == "text":
        return {"role": "assistant", "content": f"<think>Hm.</think>Next comes part {number} of the file."}
    id = f"chatcmpl-tool-{chance.randbytes(8).hex()}" if kind == "random id" else "functions.bash:0"
    arguments = json.dumps({"command": f"grep -n größe source/part{number}.py", "timeout": 5})
    return {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "bash", "arguments": arguments}}]}


def each_call(change):
    return lambda history: [change(call) for message in history for call in message.get("tool_calls", ())]


def each_text(role, change, keep=0):
    def rewrite(history):
        chosen = [message for message in history[2:] if message["role"] == role]
        for message in chosen[: len(chosen) - keep]:
            message["content"] = change(message.get("content") or "")

    return rewrite


def respell(call):
    call["function"]["arguments"] = json.dumps(
        dict(reversed(json.loads(call["function"]["arguments"]).items())), indent=1, ensure_ascii=False
    )


REWRITES = [
    lambda history: history[0].update(content=f"It is call {len(history)}."),
    each_call(lambda call: call.update(id="".join(filter(str.isalnum, call["id"])).upper())),
    each_call(lambda call: call.update(id=f"toolu_{call['id']}_0")),
    each_call(lambda call: call.update(id=call["id"][-9:])),
    each_call(lambda call: call.update(id="call_1")),
    each_call(respell),
    each_text("user", lambda text: "[cleared]"),
    each_text("assistant", lambda text: text[:5], keep=1),
    each_text("assistant", lambda text: text.rpartition("</think>")[2] + "\n"),
    lambda history: history.__delitem__(slice(2, -2)),
]


def offer(offers, secret, history, message, caller="key"):
    response = ReplyReader()
    response.add({"choices": [{"message": message}]})
    offers.offer(secret, claims.offered(Request.of({"messages": history}), caller, response)[0].all())


def claim(offers, history, caller="key"):
    return offers.claim(claims.claimed(Request.of({"messages": history}), caller, []).all())[0]


@given(
    st.lists(st.sampled_from(["text", "random id", "counted id"]), min_size=2, max_size=8),
    st.lists(st.sampled_from(REWRITES), max_size=4),
    st.integers(0, 99),
)
def test_a_conversation_keeps_its_session_however_it_is_rewritten(kinds, rewrites, seed):
    offers, history, chance = Offers(), list(START), random.Random(seed)
    for number, kind in enumerate(kinds):
        sent = copy.deepcopy(history)
        for rewrite in rewrites:
            rewrite(sent)
        assert claim(offers, sent, "another key") == ""
        assert claim(offers, sent) == ("ours" if number else "")
        assert claim(offers, sent) == ""
        offer(offers, "ours", sent, message := reply(kind, number, chance))
        history += [message, {"role": "user", "content": f"result {number}"}]


@pytest.mark.parametrize("kind", ["text", "counted id"])
def test_a_reply_that_two_sessions_gave_counts_for_neither(kind):
    offers, message = Offers(), reply(kind, 0, None)
    for secret in "ab":
        offer(offers, secret, START, message)
    assert claim(offers, [*START, message]) == ""


def test_the_retry_of_one_of_two_alike_sessions_does_not_get_the_other():
    offers, message = Offers(), reply("text", 0, None)
    histories = {secret: [*START, {"role": "user", "content": secret}] for secret in "ab"}
    for secret, history in histories.items():
        offer(offers, secret, history, message)
    assert [claim(offers, [*histories[secret], message]) for secret in "aab"] == ["a", "", "b"]


@pytest.mark.parametrize(("text", "task"), [("Done.", "Fix it."), ("Let me run the tests again now.", "Another.")])
def test_guessing_a_common_reply_is_not_enough(text, task):
    offers, message = Offers(), {"role": "assistant", "content": text}
    offer(offers, "ours", [*START, {"role": "user", "content": "a private result"}], message)
    assert claim(offers, [{"role": "user", "content": task}, message]) == ""


@pytest.mark.parametrize(
    "id", ["call_3", "functions.str_replace_editor:12", "call_00000000000000001", "toolcallone", ""]
)
def test_an_id_that_only_counts_is_not_random(id):
    assert proofs.random_part(id) == ""
