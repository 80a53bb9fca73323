"""The counts of a Predicted Output, in the responses that vLLM sends."""

import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agspec_adapters.failures import Failures
from agspec_adapters.http.prediction import PredictionUsage, _common_length

USAGE = {"completion_tokens": 4, "completion_tokens_details": {"reasoning_tokens": 1}}
COUNTED = {"reasoning_tokens": 1, "accepted_prediction_tokens": 3, "rejected_prediction_tokens": 2}


def passed(start, bodies, encode=str.split):
    usage = PredictionUsage("a b c d e", encode, Failures(logging.root))
    messages = [start, *({"body": each, "more_body": each is not bodies[-1]} for each in bodies)]
    start, *rest = (out for each in messages for out in (usage.filled(each) if usage.takes(each) else [each]))
    return dict(start["headers"]), b"".join(each["body"] for each in rest)


@pytest.mark.parametrize("ending", [[], [b""]])
def test_a_whole_response_gets_them_and_a_true_length(ending):
    body = json.dumps({"choices": [{"message": {"content": "a x c d"}}], "usage": USAGE}).encode()
    headers, sent = passed({"status": 200, "headers": [(b"content-length", b"%d" % len(body))]}, [body, *ending])
    assert json.loads(sent)["usage"]["completion_tokens_details"] == COUNTED
    assert int(headers.get(b"content-length", len(sent))) == len(sent)


def test_of_a_stream_only_the_last_event_changes():
    events = [{"choices": [{"delta": {"content": text}}], "usage": USAGE} for text in ("a x", " c d")]
    bodies = [f"data: {json.dumps(each)}\n\n".encode() for each in [*events, {"choices": [], "usage": USAGE}]]
    *same, last, done, _ = passed({"status": 200, "headers": []}, [*bodies, b"data: [DONE]\n\n"])[1].split(b"\n\n")
    assert [*same, done] == [*(each.strip() for each in bodies[:2]), b"data: [DONE]"]
    assert json.loads(last[5:])["usage"]["completion_tokens_details"] == COUNTED


@pytest.mark.parametrize(("status", "encode"), [(400, str.split), (200, int)])
def test_an_error_or_a_fault_of_ours_changes_nothing(status, encode):
    body = json.dumps({"choices": [{"message": {"content": "a"}}], "usage": USAGE}).encode()
    headers = {b"content-length": b"%d" % len(body)}
    assert passed({"status": status, "headers": list(headers.items())}, [body], encode) == (headers, body)


@given(st.lists(st.integers(0, 4), max_size=12), st.lists(st.integers(0, 4), max_size=12))
def test_the_common_length_is_the_textbooks(first, second):
    row = [0] * (len(second) + 1)
    for token in first:
        above, row = row, [0]
        for place, other in enumerate(second):
            row.append(above[place] + 1 if token == other else max(row[-1], above[place + 1]))
    assert _common_length(first, second) == row[-1]
