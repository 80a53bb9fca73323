"""The package works outside the checkout, with only its base dependencies."""

import importlib.metadata
import shutil
import subprocess
import sys

import grimp
import pytest
import tomllib

from agspec_core.corpora.global_corpus import CorpusFile
from agspec_core.text.tokenizer import load_tokenizer
from harness import ROOT, SMOL, logs

pytestmark = pytest.mark.install

PROGRAM = f"""
import importlib.resources, pathlib, sys
import agspec_core
from agspec_adapters import Session
from agspec_cli.processes import start_sidecar, stop
from agspec_proto import endpoints
from agspec_proto.v1 import engine_pb2, engine_pb2_grpc

assert agspec_core.__file__.startswith(sys.prefix)
assert importlib.resources.files("agspec_proto.v1").joinpath("engine.proto").is_file()
socket = pathlib.Path("s.sock")
sidecar = start_sidecar(socket, "--tokenizer", {SMOL!r}, "--policy", "adaptive", "--cost", "light")
with Session(socket) as session:
    session.open_file("a.txt", "one two three")
    session.wait_indexed(30)
    stub = engine_pb2_grpc.EngineServiceStub(endpoints.connect(endpoints.engine_socket(socket)))
    print(stub.DraftText(engine_pb2.DraftTextRequest(secret=session.secret, context="one two")).text)
stop(sidecar)
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True, timeout=900).stdout


@pytest.mark.short
def test_the_client_installs_without_a_compiler_and_says_what_it_lacks(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT / "client", cwd=folder)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    flags = "--only-binary", ":all:", "--no-compile"
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", *flags, wheel, cwd=folder)
    assert run("env/bin/agspec", "--version", cwd=folder) == f"{importlib.metadata.version('agspec')}+client\n"

    def result(*arguments):
        return subprocess.run(["env/bin/agspec", *arguments], cwd=folder, capture_output=True, text=True)

    assert "this is the client's wheel" in result("replay", "log.jsonl").stderr
    assert "no sidecar answers" in result("doctor", "--socket", "nobody.sock").stdout
    wrapped = result("wrap", "--socket", "nobody.sock", "--", "echo", "ran")
    assert (wrapped.stdout, wrapped.stderr) == ("ran\n", "")


@pytest.mark.short
def test_the_client_has_the_bounds_of_the_whole():
    client, whole = (tomllib.loads((ROOT / each / "pyproject.toml").read_text())["project"] for each in ("client", "."))
    assert set(client["dependencies"]) < set(whole["dependencies"])


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_drafts(folder, source):
    # A repository of the working tree, so that uncommitted changes are tested too.
    repository = folder / "repository"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    if source == "git":
        identity = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run("git", *identity, *arguments, cwd=repository)
        requirement = f"git+file://{repository}"
    else:
        flags = "--no-deps", "--config-settings", "cmake.build-type=None"  # Unoptimised, it builds in half the time.
        run(sys.executable, "-m", "pip", "wheel", *flags, "--wheel-dir", folder, repository, cwd=folder)
        (requirement,) = folder.glob("*.whl")

    run(sys.executable, "-m", "venv", "env", cwd=folder)
    run("env/bin/pip", "install", "--no-compile", requirement, cwd=folder)
    # The README has users start in the clone, whose agspec_core has no extension.
    (folder / "program.py").write_text(PROGRAM)
    assert run(folder / "env/bin/python", folder / "program.py", cwd=repository) == " three\n"
    shutil.rmtree(repository)

    logs.write(folder / "log.jsonl", [logs.workload()])
    assert "Wrote" in run("env/bin/agspec", "corpus", "build", "log.jsonl", "--tokenizer", SMOL, cwd=folder)
    # This environment has the newest tokenizers library, and ours has the one that vLLM allows.
    CorpusFile(folder / "agspec.corpus").check_tokenizer(load_tokenizer(SMOL))
    assert "by corpus" in run("env/bin/agspec", "replay", "log.jsonl", "--details", cwd=folder)
    assert run("env/bin/agspec-sidecar", "--version", cwd=folder) == run("env/bin/agspec", "--version", cwd=folder)
    refused = subprocess.run(["env/bin/agspec", "serve", "model"], cwd=folder, capture_output=True, text=True)
    assert (refused.returncode, "vLLM is not installed" in refused.stderr) == (1, True)


@pytest.mark.short
def test_the_client_ships_every_module_that_it_can_import():
    graph = grimp.build_graph("agspec_adapters", "agspec_cli", "agspec_core", "agspec_proto", cache_dir=None)
    wheel = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    shipped = set()
    for path in wheel["force-include"].values():
        module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        if module in graph.modules:
            shipped |= {module} if path.endswith(".py") else {module, *graph.find_descendants(module)}
    # Only `engine_arguments` and `register` import from the rest of the plugin, and both need vLLM.
    importers = shipped - {"agspec_adapters.vllm"}
    assert {each for module in importers for each in graph.find_modules_directly_imported_by(module)} <= shipped
    assert "agspec_cli.doctor.command" in shipped
