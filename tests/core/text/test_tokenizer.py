import json

import pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from agspec_core.text.tokenizer import TokenizerError, load_tokenizer, tokenizer_file
from harness import SMOL, SOURCE


@pytest.mark.parametrize("name", ["tekken", SMOL])
def test_text_survives_a_round_trip(name):
    tokenizer = load_tokenizer(name)
    text = f"{SOURCE}\r\n\tgröße 🙂"
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("names_its_controls", [False, True])
def test_tekken_agrees_with_mistral_common(tmp_path, names_its_controls):
    definition = json.loads(tokenizer_file("tekken").read_bytes())
    if names_its_controls:
        names = ["<unk>", "<s>", "[TOOL_CALLS]", "</s>"]
        definition["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ]
    (tmp_path / "tekken.json").write_text(json.dumps(definition))
    ours, theirs = load_tokenizer(str(tmp_path)), Tekkenizer.from_file(tmp_path / "tekken.json")
    assert (ours.vocab_size, ours.end_token) == (theirs.n_words, theirs.eos_id)
    every_piece = range(theirs.num_special_tokens, theirs.n_words)
    assert ours.decode(every_piece) == theirs.decode(list(every_piece))
    text = f"{SOURCE}</s>[TOOL_CALLS]\ud800{ours.decode(every_piece)}"
    assert ours.encode(text).tolist() == theirs.encode(text, bos=False, eos=False)


@pytest.mark.parametrize(("piece", "cause"), [("AQ==", "missing or repeated"), ("AAAAAAAB", "not every byte")])
def test_a_tekken_file_with_a_damaged_token_is_refused(tmp_path, piece, cause):
    definition = json.loads(tokenizer_file("tekken").read_bytes())
    definition["vocab"][0]["token_bytes"] = piece
    (tmp_path / "tekken.json").write_text(json.dumps(definition))
    with pytest.raises(TokenizerError, match=cause):
        load_tokenizer(str(tmp_path))


def test_a_folder_saved_with_a_bom_and_truncation_gives_the_same_tokens(tmp_path):
    definition = json.loads(tokenizer_file(SMOL).read_text())
    definition["truncation"] = {
        "direction": "Right",
        "max_length": 4,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition), encoding="utf-8-sig")
    assert load_tokenizer(str(tmp_path)).encode(SOURCE) == load_tokenizer(SMOL).encode(SOURCE)


@pytest.mark.parametrize("name", ["tokenizer.json", "tekken.json"])
def test_a_broken_definition_is_named(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(TokenizerError, match=f"{tmp_path / name}: not a valid {name}"):
        load_tokenizer(str(tmp_path))


def test_a_folder_without_a_definition_says_what_is_missing(tmp_path):
    with pytest.raises(TokenizerError, match=r"neither a tokenizer\.json nor a tekken\.json"):
        load_tokenizer(str(tmp_path))


def test_text_that_tiktoken_cannot_split_is_an_error_and_no_panic(tokenizer):
    with pytest.raises(ValueError):
        tokenizer.encode(" " * 1_100_000 + "x")
