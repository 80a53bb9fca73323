import pytest

from agspec_core.text.tokenizer import load_tokenizer
from harness import SMOL


@pytest.fixture(scope="session")
def encode():
    tokenizer = load_tokenizer(SMOL)
    return lambda text: tokenizer.encode(text).tolist()
