from types import SimpleNamespace

import pytest

from agspec_adapters.vllm.sync import stop_strings

BYTES = SimpleNamespace(decode=lambda tokens, skip_special_tokens: bytes(tokens).decode(errors="replace"))


@pytest.mark.parametrize(
    ("written", "draft", "stop", "kept"),
    [
        (b"x = 1", b"</tool> and more", ["</tool>"], b"</tool"),
        (b"x = 1</to", b"ol> and more", ["more", "</tool>"], b"ol"),
        (b"</tool> was in the prompt", b" and more", ["</tool>"], b" and more"),
        (b"aa", b"ab", ["aa"], b""),
        (b"caf\xc3", b"\xa9 au lait", ["é"], b""),
        (b"anything", b" at all", [], b" at all"),
    ],
)
def test_a_draft_ends_before_the_token_that_would_complete_a_stop_string(written, draft, stop, kept):
    params = SimpleNamespace(stop=stop, skip_special_tokens=True)
    assert bytes(stop_strings.cut(list(draft), list(written), params, BYTES)) == kept
