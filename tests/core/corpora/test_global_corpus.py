import random
import struct

import pytest

from agspec_core import _native
from agspec_core.corpora import global_corpus
from agspec_core.corpora.global_corpus import HEADER_BYTES, MAGIC, CorpusFile, write_corpus
from agspec_core.offline import corpus_sources
from agspec_core.policies.paper import PaperSettings
from agspec_core.text.tokenizer import TokenizerError, load_tokenizer
from agspec_proto.files.text import FileError
from harness import SMOL, SOURCE, logs


@pytest.fixture
def path(tmp_path, tokenizer):
    write_corpus(
        tmp_path / "corpus", [tokenizer.encode(SOURCE), tokenizer.encode("one two three")], tokenizer, "tekken"
    )
    return tmp_path / "corpus"


def draft(corpus, tokens):
    return PaperSettings(first_scale=8).policy(corpus.index).propose(_native.LiveIndex(), tokens, "").tokens


def test_a_written_corpus_drafts_up_to_a_documents_end(path, tokenizer):
    corpus = CorpusFile(path)
    corpus.check_contents()
    corpus.check_tokenizer(tokenizer)
    assert tokenizer.decode(draft(corpus, tokenizer.encode("one"))) == " two three"
    assert (corpus.info.documents, corpus.info.tokens) == (2, len(tokenizer.encode(SOURCE)) + 3)
    assert path.stat().st_size <= HEADER_BYTES + 8 * corpus.info.tokens + 4


def test_chunk_boundaries_change_nothing(path, tokenizer, monkeypatch):
    before = path.read_bytes()
    monkeypatch.setattr(global_corpus, "_CHUNK", 7)
    write_corpus(path, [tokenizer.encode(SOURCE), tokenizer.encode("one two three")], tokenizer, "tekken")
    assert path.read_bytes() == before


def test_it_is_tied_to_its_tokenizer(path):
    with pytest.raises(TokenizerError, match=r"built with another tokenizer \(tekken\)"):
        CorpusFile(path).check_tokenizer(load_tokenizer(SMOL))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-4], "cut short"),
        (lambda data: data[:40], "header is cut short"),
        (lambda data: b"", "not an AgSpec corpus"),
        (lambda data: MAGIC + struct.pack("<I", 2) + data[len(MAGIC) + 4 :], "version 2.*upgrade AgSpec"),
        (lambda data: data[:-1] + b"\x55", "checksum"),
    ],
)
def test_a_damaged_file_says_how(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FileError, match=message):
        CorpusFile(path).check_contents()


def test_garbage_in_the_body_gives_only_valid_tokens(path, tokenizer):
    data, chance = path.read_bytes(), random.Random(0)
    tokens = tokenizer.encode(SOURCE)
    for _ in range(50):
        damaged = bytearray(data)
        for _ in range(40):
            damaged[chance.randrange(HEADER_BYTES, len(data))] = chance.randrange(256)
        path.unlink()
        path.write_bytes(damaged)
        corpus = CorpusFile(path)
        assert all(token < 2**31 for end in range(len(tokens)) for token in draft(corpus, tokens[:end]))


def test_a_failed_build_leaves_the_old_corpus_and_no_litter(path, tokenizer):
    before = path.read_bytes()
    with pytest.raises(FileError, match="no text"):
        write_corpus(path, [], tokenizer, "tekken")
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_folder_gives_replies_and_text_and_reports_the_rest(tmp_path, tokenizer):
    logs.write(tmp_path / "a.jsonl", [logs.workload(answer="Done.")])
    files = {
        "b.json": b'{"name": "no log"} // comment',
        "c.py": "x = 1\r\n".encode("utf-16"),
        "d.png": b"\x89PNG\0",
        "e.traj": b"{",
        "f.py": b'key = "AKIA' + b"A" * 16 + b'"',
        ".env": b"hidden",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    skipped, secrets = [], []
    found = corpus_sources.documents(
        [tmp_path],
        tokenizer,
        on_skip=skipped.append,
        on_unread_log=lambda _: None,
        on_secret=lambda *a: secrets.append(a),
    )
    assert [tokenizer.decode(document) for document in found][1:] == [
        "Done.</s>",
        files["b.json"].decode(),
        "x = 1\n",
        files["f.py"].decode(),
    ]
    assert [str(error).partition(":")[0] for error in skipped] == [str(tmp_path / "e.traj")]
    assert secrets == [(tmp_path / "f.py", "an AWS access key")]


@pytest.mark.parametrize(
    ("text", "is_secret"),
    [
        ("-----BEGIN RSA " + "PRIVATE KEY-----", True),
        ("ghp_" + "a1" * 18, True),
        ("OPENAI=sk-" + "a1" * 16, True),
        ("postgres://app:" + "hunter22@db/app", True),
        ('DB_PASSWORD = "' + "k3" * 8 + '"', True),
        ('TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"', False),
        ("password = read_password_from_file2(path)", False),
        ("task-1234567890123456789012345", False),
        ("https://user:{password}@host", False),
    ],
)
def test_what_looks_like_a_secret(text, is_secret):
    assert bool(corpus_sources.secret_in(text)) == is_secret
