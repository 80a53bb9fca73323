import json
import os
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from agspec_cli import options
from agspec_cli.processes import stop
from agspec_proto.settings import Settings, sources, values
from agspec_proto.settings.sources import SettingError
from harness import BIN, ROOT, eventually
from harness.processes import command
from harness.sidecars import Stubs


def test_a_flag_beats_a_variable_which_beats_the_file(folder):
    stubs, config = Stubs(folder), folder / "agspec.toml"
    config.write_text(f'socket = "{stubs.socket}"\nmax_memory = "1GiB"\nwatch = ["{folder}"]\nfreeze-weights = true\n')
    variable = {"AGSPEC_MAX_MEMORY": "2GiB"}
    for flags, variables, limit in [
        ([], {}, 1 << 30),
        ([], variable, 2 << 30),
        (["--max-memory", "3GB"], variable, 3e9),
    ]:
        process = subprocess.Popen(
            [BIN / "agspec-sidecar", "run", "--config", config, *flags], env=os.environ | variables
        )
        try:
            eventually(stubs.socket.exists)
            assert (
                json.loads(command("status", "--json", AGSPEC_CONFIG=str(config)).stdout)["memory_limit_bytes"] == limit
            )
        finally:
            stop(process)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('max-memroy = "1GiB"', "unknown setting 'max-memroy'; did you mean 'max-memory'?"),
        ("[limits]\ncap = 3", "unknown setting 'limits'"),
        ("cap = [3]", "must be a string, a number"),
        ("version = 2", "upgrade AgSpec"),
        ("version = 1\ncap = [3]", "must be a string, a number"),
        ('version = "1"', "version '1', but"),
        ('corpus = "a\\u0000"', "'corpus' has a character"),
        ("cap 3", "line 1"),
        ('max-memory = "lots"', "such as 512MiB"),
        ('watch = ["/no/such/folder"]', "is not a folder"),
    ],
)
def test_a_mistake_in_the_file_is_an_error(folder, text, cause):
    (folder / "a.toml").write_text(text)
    result = command("run", "--config", folder / "a.toml", "--socket", folder / "s", COLUMNS="200")
    assert result.returncode
    assert cause in result.stderr


def test_serve_takes_settings_as_prefixed_flags():
    arguments = ["m", "--agspec-cap=8", "--tokenizer", "t", "--agspec-watch", "a", "--agspec-watch", "b"]
    assert options.take_serve_flags(arguments) == ({"cap": "8", "watch": "a:b"}, ["m", "--tokenizer", "t"])
    assert options.take_serve_flags(["--agspec-no-self-check", "m"]) == ({"self-check": "0"}, ["m"])
    for wrong in (["--agspec-kap", "8"], ["--agspec-cap"], ["--agspec-no-cap"], ["--agspec-no-share=1"]):
        with pytest.raises(SettingError):
            options.take_serve_flags(wrong)


@pytest.mark.parametrize("name", [each.name for each in Settings.declared() if each.kind is values.SWITCH])
@pytest.mark.parametrize(
    ("flag", "variable", "expected"), [("--no-{}", "1", False), ("--{}", "0", True), ("", "1", True), ("", "0", False)]
)
def test_a_flag_turns_any_switch_on_or_off(monkeypatch, name, flag, variable, expected):
    monkeypatch.setenv(sources.variable(name), variable)
    app, found = typer.Typer(), []

    @app.command()
    @options.with_settings(name)
    def read(settings):
        found.append(Settings.named(name).read(settings))

    CliRunner().invoke(app, flag.format(name))
    assert found == [expected]


@pytest.mark.parametrize("words", ["agspec", "agspec replay", "agspec bench", "agspec-sidecar", "agspec-sidecar run"])
def test_help_imports_no_large_library(words):
    program, *subcommand = words.split()
    command = [sys.executable, "-X", "importtime", BIN / program, *subcommand, "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    if not any(name.startswith("typer._click") for name in imported):  # Such an old typer loads it for any help.
        imported.discard("rich")
    assert imported & {"typer", "grpc", "numpy", "tokenizers", "rich", "prometheus_client"} == {"typer"}


def test_the_manuals_table_is_the_one_that_the_settings_give():
    table = subprocess.check_output([sys.executable, ROOT / "scripts/settings_table.py"], text=True)
    assert "`max-memory`" in table
    assert table in (ROOT / "docs/settings.md").read_text(), "paste in what scripts/settings_table.py prints"
