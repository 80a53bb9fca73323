import json
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from agspec_adapters import Session
from agspec_cli.main import app
from agspec_cli.processes import start_sidecar, stop
from agspec_cli.replay import width
from agspec_proto.v1 import engine_pb2
from harness import SMOL, SOURCE, logs
from harness.sidecars import Stubs


def agspec(arguments, code=0):
    result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(autouse=True)
def files(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("agspec_core.offline.replay.verdict.MIN_TOKENS", 50)  # So that one short session will do.
    logs.write(folder / "logs" / "eval.jsonl", [logs.workload()])
    logs.write(folder / "logs" / "history.jsonl", [logs.workload(f"{SOURCE}{n}", str(n)) for n in range(3)])


@pytest.mark.parametrize(("cost", "per_token", "longest"), [("light", 0.01, 64), ("loaded", 0.1, 24), ("0.2", 0.2, 24)])
def test_json_is_one_object_whose_figures_fit_together(cost, per_token, longest):
    command = (
        f"replay logs/eval.jsonl --history logs/history.jsonl --tokenizer {SMOL} --policy paper --cost {cost} --json"
    )
    figures = json.loads(agspec(command).stdout)
    assert figures["tokens"] == figures["steps"] + figures["accepted"]
    assert figures["speedup"] == figures["tokens"] / (figures["steps"] + per_token * figures["drafted"]) > 1.5
    assert 0 < figures["longest_draft"] <= longest
    assert figures["corpora"]["global"]["accepted"] > 0
    on_tree = json.loads(agspec(f"{command} --index suffix").stdout)
    assert (on_tree["index"], on_tree["steps"]) == ("suffix", figures["steps"])


@pytest.mark.parametrize(
    ("model", "tokens"),
    [
        ("hosted_vllm/Qwen/Qwen3.6-27B", 29),
        ("qwen3-next-80b-a3b", 29),
        ("Qwen/Qwen3-8B", 64),
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct", 64),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B", 15),
        ("nvidia/Llama-3.1-Nemotron-70B", 64),
        ("moonshotai/Kimi-Linear-48B-A3B-Instruct", 4),
        ("deepseek-ai/DeepSeek-V3.1", 64),
    ],
)
def test_a_models_width_is_told_by_its_name(model, tokens):
    assert width.usual([model]).tokens == tokens


def test_the_forecast_keeps_to_the_models_width(folder):
    def replayed(flags):
        return json.loads(agspec(f"replay logs --tokenizer {SMOL} --cost light --json {flags}").stdout)

    (folder / "tuned").mkdir()
    (folder / "tuned" / "config.json").write_text('{"model_type": "kimi_linear"}')
    wide, narrow = replayed(""), replayed("--model tuned")
    assert (wide["width"], narrow["width"], replayed("--model tuned --cap 9")["longest_draft"]) == (64, 4, 9)
    assert max(each["longest_draft"] for each in narrow["policies"].values()) == 4 < wide["longest_draft"]
    assert narrow["loads"][0]["speedup"] < wide["loads"][0]["speedup"]
    assert replayed("--model tuned --drafter 0.8,0.6")["costs"]["light"]["with_agspec"]["longest_draft"] == 4


def test_a_drafters_gain_is_forecast_from_the_rates_that_vllm_logs():
    command = ["replay", "logs", "--tokenizer", SMOL, "--drafter", "0.840, 0.660, 0.490"]
    assert CliRunner().invoke(app, command).stdout.startswith("Modelled, not timed: with AgSpec your drafter")
    forecast = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert (forecast["modelled"], list(forecast["costs"])) == (True, ["light", "loaded"])
    light = forecast["costs"]["light"]
    alone, merged = light["drafter"], light["with_agspec"]
    assert alone["tokens"] == merged["tokens"]
    assert alone["longest_draft"] == 3 < merged["longest_draft"]
    assert merged["speedup"] == merged["tokens"] / (merged["steps"] * 1.12 + 0.01 * merged["drafted"])
    assert light["gain"] == merged["speedup"] / alone["speedup"] > 1.1
    assert 0 < light["retrieval_accepted"] < merged["accepted"]


def test_a_drafter_that_the_simulation_cannot_match_is_pointed_out():
    assert "likely to be too low" in agspec("replay logs --drafter 0.05 --cost light").stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((f"--drafter={rates}", "rates from 0 to 1") for rates in ("84,66", "nan", "", "mtp")),
        ("--drafter 0.5,0.7", "none exceeds the one before"),
        ("--drafter 0.5 --policy paper", "takes no --policy"),
    ],
)
def test_bad_acceptance_rates_are_refused(flags, cause):
    assert cause in agspec(f"replay logs {flags}", code=1).stderr


def test_the_details_compare_the_policies():
    result = agspec("replay logs --details")
    assert "logs/history.jsonl as the history" in result.stderr
    for expected in ("by role", "by corpus", "pld", "re-implementation of REST", "modelled, not timed"):
        assert expected in result.stdout


def test_a_history_that_holds_the_measured_sessions_gets_a_warning():
    command = f"replay logs/eval.jsonl --tokenizer {SMOL} --policy pld --history"
    assert "also in the history" in agspec(f"{command} logs").stderr
    assert "also in the history" not in agspec(f"{command} logs/history.jsonl").stderr


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_log_text_stays_text(folder):
    hostile = '</pre></svg>"><script>alert(1)</script><img src=x onerror=alert(2)>[/red]'
    answer = f"{SOURCE}{hostile} 数🙂 {hostile} 数🙂"
    logs.write(folder / "hostile.jsonl", [logs.workload(answer, name=hostile, role=hostile, model=hostile)] * 60)
    agspec(f"replay hostile.jsonl --tokenizer {SMOL} --policy paper --html report.html")
    page = Page((folder / "report.html").read_text())
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert page.tags.count("svg") == 3
    assert answer in page.text
    assert f"{hostile} (cap " in page.text


def test_every_report_names_the_parts_that_were_not_understood(folder):
    odd = {"role": "assistant", "content": [{"type": "<b>\x1b[2J"}] * 2}
    logs.write(folder / "odd.jsonl", [{"messages": [*logs.MESSAGES, odd]}])
    command, named = "replay odd.jsonl --policy pld --model GLM-4.6", "2 of kind '<b>\\x1b[2J'"
    result = agspec(f"{command} --html page.html")
    for report in (result.stdout, Page((folder / "page.html").read_text()).text):
        assert named in report
        assert "spelled with raw strings" in report
    assert "odd.jsonl" in result.stderr
    assert json.loads(agspec(f"{command} --json").stdout)["unread"] == {"<b>\x1b[2J": 2}


def test_a_log_too_short_to_tell_gets_no_verdict(folder, monkeypatch):
    monkeypatch.setattr("agspec_core.offline.replay.verdict.MIN_TOKENS", 500)
    command = f"replay logs/eval.jsonl --tokenizer {SMOL}"
    shown = agspec(f"{command} --policy pld --html page.html").stdout, agspec(f"{command} --drafter 0.8").stdout
    figures = json.loads(agspec(f"{command} --json").stdout)
    assert f"wrote {figures['tokens']} tokens" in figures["no_verdict"]
    assert "loads" not in figures
    for report in (*shown, Page((folder / "page.html").read_text()).text):
        assert figures["no_verdict"] in report
        assert not any(words in report for words in ("as fast as", "would decode", "batch size"))
    assert json.loads(agspec(f"{command} --drafter 0.8 --json").stdout)["costs"]["light"]["gain"] is None


def test_what_the_commands_build_is_what_the_sidecar_serves(folder):
    (folder / "keys.py").write_text('TOKEN = "ghp_' + "a1" * 18 + '"')
    built = agspec(f"corpus build logs/history.jsonl keys.py --tokenizer {SMOL}")
    assert "keys.py seems to hold a GitHub token" in built.stderr
    assert "a1a1" not in built.output
    assert json.loads(agspec("corpus info agspec.corpus --json").stdout)["documents"] == 7
    agspec(f"profile logs/history.jsonl --tokenizer {SMOL}")
    document = json.loads((folder / "agspec-profile.json").read_text())
    document["models"]["*"]["*"]["cap"] = 2
    (folder / "agspec-profile.json").write_text(json.dumps(document))

    stubs = Stubs(folder)
    flags = f"--tokenizer {SMOL} --index suffix --corpus agspec.corpus --profile agspec-profile.json"
    sidecar = start_sidecar(stubs.socket, *flags.split())
    try:
        with Session(stubs.socket) as session:
            assert session.wait_indexed(30)
            draft = stubs.draft(session.secret, "def parse_header(line")
            assert (draft.corpus, len(draft.tokens)) == (engine_pb2.CORPUS_GLOBAL, 2)
    finally:
        stop(sidecar)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (f"replay nowhere --tokenizer {SMOL}", "nowhere: No such file"),
        ("replay logs --policy best", "unknown policy 'best'"),
        (f"replay logs --tokenizer {SMOL} --policy pld --html no/folder.html", "cannot be written"),
        (f"profile logs/eval.jsonl -o logs/eval.jsonl --tokenizer {SMOL}", "is also an input"),
        (f"corpus build logs/eval.jsonl -o logs/eval.jsonl --tokenizer {SMOL}", "is also an input"),
        ("replay logs --html logs/eval.jsonl", "is also an input; choose another --html"),
        ("replay logs --html logs/history.jsonl", "is also an input; choose another --html"),
        (f"corpus build nowhere --tokenizer {SMOL}", "nowhere: No such file"),
        ("corpus info logs/eval.jsonl", "not an AgSpec corpus"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    assert cause in agspec(arguments, code=1).stderr


def test_replay_takes_several_paths_and_counts_the_calls():
    command = f"replay logs/eval.jsonl logs/history.jsonl --tokenizer {SMOL} --policy pld --json"
    assert json.loads(agspec(command).stdout)["calls"] == 8


def test_a_corpus_input_that_looks_like_a_log_but_is_none_gets_a_warning(folder):
    (folder / "odd.json").write_text(json.dumps({"run": {"turns": logs.MESSAGES}}))
    (folder / "package.json").write_text(json.dumps({"name": "a", "type": "module"}))
    errors = agspec(f"corpus build odd.json package.json --tokenizer {SMOL}").stderr
    assert ("odd.json" in errors, "looks like a log" in errors, "package.json" in errors) == (True, True, False)


@pytest.mark.parametrize("has_peer", [True, False])
def test_the_verdict_comes_first_and_names_what_it_compared_with(has_peer, monkeypatch, folder):
    if has_peer:
        pytest.importorskip("arctic_inference")
    monkeypatch.setattr("agspec_core.offline.replay.peer.is_installed", lambda: has_peer)
    lines = agspec("replay logs --html page.html").stdout.splitlines()
    answer = json.loads(agspec("replay logs --json").stdout)["answer"]
    rival = "suffix drafter" if has_peer else "ngram drafter"
    assert f"{answer['default']['light']:.2f}x as fast as plain vLLM" in lines[0]
    assert f"{answer['default']['light'] / answer['rival']['light']:.2f}x as fast as its {rival}" in lines[0]
    assert lines[1] == "Run: agspec serve MODEL"
    assert len(lines) <= 15
    page = (folder / "page.html").read_text().partition("<body>")[2]
    assert page.lstrip().startswith(f"<h1>AgSpec replay</h1>\n<p><b>{lines[0][:50]}")


def test_with_share_a_session_drafts_from_the_ones_before_it():
    isolated, shared = (
        json.loads(agspec(f"replay logs/history.jsonl --policy adaptive --json {flag}").stdout)
        for flag in ("", "--share")
    )
    assert shared["steps"] < isolated["steps"]
    assert shared["corpora"]["shared"]["accepted"] > 0
