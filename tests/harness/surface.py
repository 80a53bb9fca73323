"""What docs/api.md calls public, as one line for each promise. `make baseline` freezes it in tests/release."""

import ast
import contextlib
import importlib.metadata
import importlib.util
import inspect
import json
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import typer.main
from prometheus_client.parser import text_string_to_metric_families

from harness import BIN, SMOL, SOURCE, logs, processes

_NAMED_BY_USERS = {"roles", "policies", "costs", "evictions", "skipped_files"}


def commands():
    def walk(name, command):
        yield f"command {name}"
        for option in command.params:
            if option.param_type_name == "option":
                yield from (
                    f"flag {name} {flag}" + " VALUE" * (not option.is_flag)
                    for flag in option.opts + option.secondary_opts
                )
        for word, child in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {word}", child)

    for script in importlib.metadata.distribution("agspec").entry_points.select(group="console_scripts"):
        yield from walk(script.name, typer.main.get_command(script.load()))


def settings():
    from agspec_proto.settings import Settings
    from agspec_proto.settings.sources import variable

    for setting in Settings.declared():
        yield f"variable {variable(setting.name)}"
        if setting.is_key:
            yield f"key {setting.name}"


def tags():
    from agspec_proto import tags

    yield from (f"tag {value}" for name, value in vars(tags).items() if name.endswith(("_KEY", "_HEADER")))


def python_names():
    from agspec_adapters import Session

    members = {f"agspec_adapters:Session.{name}" for name in dir(Session) if not name.startswith("_")}
    for name in ("agspec_adapters:Session", *members, "agspec_adapters.vllm:engine_arguments"):
        yield f"python {name}"
        with contextlib.suppress(TypeError):  # A property.
            parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
            required = [
                each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD
            ]
            yield f"python {name} requires {required}"
            for place, each in enumerate(parameters):
                default = "" if each.default is each.empty else f"={each.default!r}"
                yield f"python {name}({each.name}{default})" + f" at {place}" * (
                    each.kind == each.POSITIONAL_OR_KEYWORD
                )
    # These import a scaffold or vLLM, so they are read, not run. Their own tests run them.
    for module in ("aider", "mini", "openhands", "sweagent", "vllm.scheduler", "vllm.v1", "vllm.v2", "vllm.middleware"):
        source = Path(importlib.util.find_spec(f"agspec_adapters.{module}").origin).read_text()
        for node in ast.parse(source).body:
            if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "__all__":
                yield from (f"python agspec_adapters.{module}:{name}" for name in ast.literal_eval(node.value))


def outputs(folder):
    """Also leaves a corpus, a profile and a state file in `folder`."""
    from agspec_adapters import Session
    from agspec_proto.tags import Tags

    def run(command):
        program, *words = command.split()
        return subprocess.run([BIN / program, *words], cwd=folder, check=True, capture_output=True).stdout

    sessions = [logs.workload(f"{SOURCE}{number}", str(number)) for number in range(3)]
    sessions[0]["calls"][1]["new_input"][0]["text"] = "Opened."  # So that the workspace has drafts to report.
    logs.write(folder / "log.jsonl", sessions)
    run(f"agspec corpus build log.jsonl --tokenizer {SMOL} -o stored.corpus")
    run(f"agspec profile log.jsonl --tokenizer {SMOL} -o profile.json")
    yield from _keys("json corpus info", json.loads(run("agspec corpus info stored.corpus --json")))
    replay = f"agspec replay log.jsonl --tokenizer {SMOL} --json"
    yield from _keys("json replay", json.loads(run(f"{replay} --policy adaptive")))
    if b"--drafter" in run("agspec replay --help"):
        yield from _keys("json replay --drafter", json.loads(run(f"{replay} --drafter 0.8 --cost light")))
    flags = ["--policy", "paper", "--state", folder / "state.json"]
    with processes.running(folder, *flags) as sidecar, Session(sidecar.socket) as session:
        session.open_file(".env", "skipped")
        assert session.wait_indexed(30)
        text = list(range(100, 200))
        sidecar.decode(Tags(session.secret, "coder"), text, text)
        yield from _keys("json status", json.loads(run(f"agspec-sidecar status --socket {sidecar.socket} --json")))
        for family in text_string_to_metric_families(processes.scrape(sidecar.metrics_port)):
            yield f"metric {family.name} {family.type}"
            yield from (f"metric {family.name} by {label}" for sample in family.samples for label in sample.labels)


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            child = f"{path} " + ("*" if path.rpartition(" ")[2] in _NAMED_BY_USERS else key)
            yield child
            yield from _keys(child, item)


def promises(folder):
    return {*commands(), *settings(), *tags(), *python_names(), *outputs(folder)}


def freeze(target):
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        (target / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(promises(Path(folder)))))
        for name in ("stored.corpus", "profile.json", "state.json"):
            (target / name).write_bytes(Path(folder, name).read_bytes())


if __name__ == "__main__":
    freeze(Path(sys.argv[1]))
