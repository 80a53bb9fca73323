import os
from pathlib import Path
from unittest import mock

import pytest

from agspec_adapters import Session
from agspec_adapters.vllm.settings import plugin_settings
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import Reader, SettingError


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("AGSPEC_CONFIG", str(tmp_path / "a.toml"))
    return tmp_path / "a.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_plugin_reads_the_file_however_it_was_saved(file, encoding):
    file.write_bytes(
        'socket = "/größe/a.sock"\r\nstep_timeout_ms = 25\r\nallow-untested-vllm = true\r\n'.encode(encoding)
    )
    settings = plugin_settings()
    assert settings.engine_address == Path("/größe/a.engine.sock")
    assert (settings.step_timeout_ms, settings.allow_untested_vllm) == (25, True)


def test_a_stored_file_may_still_call_the_index_engine(file):
    file.write_text('engine = "suffix"')
    assert Settings().index == "suffix"


def test_a_child_gets_the_same_values_without_the_file(file, monkeypatch):
    file.write_text('cap = 8\nwatch = ["a", "b"]\nmode = "sync"')
    monkeypatch.setenv("AGSPEC_CAP", "9")
    monkeypatch.setattr("os.environ", Settings({"cap": "10"}).child_environment())
    file.unlink()
    assert (Settings().cap, Settings().watch, Settings().mode) == (10, (Path("a"), Path("b")), "sync")


def test_a_wrong_value_is_named_with_its_place_and_stops_only_its_readers(file):
    file.write_text('max-memory = "lots"')
    Settings().check(Reader.PLUGIN | Reader.CLIENT)
    with pytest.raises(SettingError, match=f"'max-memory' in {file} must be .* not 'lots'"):
        Settings().check(Reader.SIDECAR)


def test_a_client_goes_on_without_a_file_that_it_cannot_read(sidecar, file, monkeypatch):
    monkeypatch.setenv("AGSPEC_SOCKET", str(sidecar.socket))
    with Session() as session:
        assert session.wait_indexed(30)
        assert session.failures == {"settings file ignored": 1}


OURS, THEIRS = "http://gpu:8000/v1", "https://vendor.example.com/v1"


@pytest.mark.parametrize(
    ("variables", "key"),
    [
        ({"OPENAI_API_KEY": "k"}, ""),
        ({"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": THEIRS}, ""),
        ({"OPENAI_API_KEY": "k", "ANTHROPIC_BASE_URL": OURS}, ""),
        ({"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": f"{OURS}/"}, "k"),
        ({"ANTHROPIC_AUTH_TOKEN": "k", "ANTHROPIC_BASE_URL": "http://gpu:8000"}, "k"),
        ({"AGSPEC_API_KEY": "k"}, "k"),
        ({"AGSPEC_API_KEY": "k", "AGSPEC_URL": THEIRS}, ""),
    ],
)
def test_a_key_goes_only_to_the_server_that_it_was_given_for(variables, key):
    with mock.patch.dict(os.environ, variables, clear=True):
        assert Settings().model_server(OURS).api_key == key


def test_a_bad_url_is_shown_without_its_password():
    with pytest.raises(ValueError, match=r"not 'gpu:8000'$"):
        Settings({"url": "ann:hunter2@gpu:8000"}).model_server()
