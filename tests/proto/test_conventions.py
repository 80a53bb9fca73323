import os
from array import array
from pathlib import Path

import pytest

from agspec_core.corpora.live import Corpus
from agspec_core.text.forms import Form
from agspec_proto import endpoints, lane, tags
from agspec_proto.settings import Settings
from agspec_proto.v1 import engine_pb2


def test_the_cores_enums_have_the_apis_values():
    assert {f"FORM_{form.name}": form.value for form in Form}.items() <= dict(engine_pb2.Form.items()).items()
    names = {corpus: f"CORPUS_{corpus.name}" for corpus in Corpus} | {Corpus.NONE: "CORPUS_UNSPECIFIED"}
    assert {name: corpus.value for corpus, name in names.items()} == dict(engine_pb2.Corpus.items())


def test_a_session_id_is_the_start_of_the_secrets_sha256():
    assert tags.session_id("abc") == "ba7816bf8f01cfea414140de5dae2223"


def test_the_engine_socket_sits_beside_the_adapters(monkeypatch):
    monkeypatch.setenv("AGSPEC_SOCKET", "/run/a/b.sock")
    assert Settings().engine_address == Path("/run/a/b.engine.sock")
    monkeypatch.setenv("AGSPEC_ENGINE_SOCKET", "/run/c")
    assert Settings().engine_address == Path("/run/c")


def test_a_default_folder_that_others_can_write_to_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoints, "default_folder", lambda: tmp_path)
    tmp_path.chmod(0o777)
    with pytest.raises(PermissionError, match="only you can write"):
        endpoints.connect(tmp_path / "sidecar.sock")
    tmp_path.chmod(0o700)
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(PermissionError, match="only you can write"):
        endpoints.connect(tmp_path / "sidecar.sock")


def test_a_frame_is_taken_only_once_it_is_whole():
    frame = array("I", [10, 7, 1, 1, 2, 5, 1, 3, 99, 40, 41]).tobytes()
    buffer = bytearray()
    for byte in frame:
        assert lane.take_drafts(buffer) is None
        buffer.append(byte)
    buffer += b"next"
    assert lane.take_drafts(buffer) == lane.Drafts(7, [2], [5], [1], [3], [99], [40, 41])
    assert buffer == b"next"


@pytest.mark.parametrize("words", [[0], [2**32 - 1], [3, 1, 5, 0], [3, 1, 0, 2**32 - 1]])
def test_a_malformed_frame_is_an_error(words):
    with pytest.raises(ValueError, match="frame"):
        lane.take_drafts(bytearray(array("I", words)))
