import json

import pytest

from agspec_core.tokenizer import TokenizerError, load_tokenizer, tokenizer_file
from harness import SMOL, SOURCE


@pytest.mark.parametrize("name", ["tekken", SMOL])
def test_text_survives_a_round_trip(name):
    tokenizer = load_tokenizer(name)
    text = f"{SOURCE}\r\n\tgröße 🙂"
    assert tokenizer.decode(tokenizer.encode(text)) == text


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
