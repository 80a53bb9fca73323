import pytest

from agspec_proto.chat.requests import Request
from agspec_proto.lineage import inputs
from agspec_proto.lineage.offers import Offers

ASK = [{"role": "user", "content": "Fix it."}]
MORE = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}]


def continues(first, second, scope="key"):
    offers, earlier = Offers(), Request.of(first)
    offers.offer("ours", [inputs.hashes(earlier, "key").whole], inputs.ends_of(earlier))
    return offers.claim(inputs.hashes(Request.of(second), scope, offers.prompt_ends()).earlier) == "ours"


def image(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"messages": ASK, "max_tokens": 9, "user": "a"}, {"messages": ASK + MORE, "stream": True, "stop": None}),
        ({"messages": ASK}, {"messages": [dict(reversed(ASK[0].items())), *MORE * 100]}),
        ({"input": ASK, "tools": [{"name": "a"}]}, {"input": ASK + MORE, "tools": [{"name": "a"}]}),
        ({"prompt": "Fix it."}, {"prompt": "Fix it. Done. Go on."}),
        (
            {"token_ids": [1, 2], "sampling_params": {"max_tokens": 9}},
            {"token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 8}},
        ),
    ],
)
def test_a_request_that_contains_every_input_continues_with_the_same_key(first, second):
    assert continues(first, second)
    assert not continues(first, second, "another key")


@pytest.mark.parametrize(
    "field",
    [
        {"tools": [{"function": {"name": "a", "description": "private"}}]},
        {"prediction": {"content": "private"}},
        {"system": "private"},
        {"documents": [{"text": "private"}]},
        {"chat_template_kwargs": {"context": "private"}},
        {"structured_outputs": {"choice": ["private"]}},
        {"vllm_xargs": {"forced_text": "private"}},
        {"a field of a later release": "private"},
        {"input": "private"},
        {"sampling_params": {"stop": ["private"]}},
    ],
    ids=lambda field: next(iter(field)),
)
def test_every_field_that_holds_text_is_an_input(field):
    assert continues({"messages": ASK} | field, {"messages": ASK + MORE} | field)
    assert not continues({"messages": ASK} | field, {"messages": ASK + MORE})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"messages": ASK + MORE}, {"messages": ASK}),
        ({"messages": ASK + MORE}, {"messages": [*ASK, MORE[0], *ASK]}),
        ({"messages": image("data:,a")}, {"messages": image("data:,b") + MORE}),
        ({"messages": [ASK, ASK + MORE]}, {"messages": [ASK + MORE]}),
        ({"prompt": "a" + "." * 99}, {"prompt": "b" + "." * 200}),
        ({"prompt": ["mine", "yours"]}, {"prompt": "mine and more"}),
        ({"prompt": "abcd"}, {"prompt": [0x64636261]}),
    ],
)
def test_a_request_that_lacks_an_input_does_not_continue(first, second):
    assert not continues(first, second)


def test_the_same_request_again_starts_afresh():
    assert not continues({"messages": ASK}, {"messages": ASK})
    assert not continues({"prompt": "Fix it."}, {"prompt": "Fix it."})


def test_each_offer_is_claimed_once_and_the_longest_match_comes_first():
    offers = Offers()
    for secret, messages in (("a", ASK), ("b", ASK), ("c", ASK + MORE)):
        offers.offer(secret, [inputs.hashes(Request.of({"messages": messages}), "").whole])
    hashes = inputs.hashes(Request.of({"messages": ASK + MORE + MORE}), "").earlier
    assert [offers.claim(hashes) for _ in range(4)] == ["c", "a", "b", ""]
