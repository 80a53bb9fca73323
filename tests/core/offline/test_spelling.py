"""The templates and logs are model-written."""

import json
from pathlib import Path

import pytest

from agspec_core.offline import logs as readers
from agspec_core.offline.spelling import Speller, style_by_name
from harness import logs

CALLS = "{% for c in m.tool_calls or [] %}CALL{% endfor %}"
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + CALLS + "[end]{% endfor %}"
RAW = TURNS.replace("CALL", "<{{ c.function.name }}>{% for v in c.function.arguments.values() %}{{ v }}{% endfor %}")
COMMAND = 'echo "<é>"\nls'
ARGUMENTS = json.dumps({"command": COMMAND}, ensure_ascii=False)
REPLY = {"role": "assistant", "content": "So.", "tool_calls": [{"name": "sh", "arguments": ARGUMENTS}] * 2}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tuned").mkdir()
    monkeypatch.setattr("huggingface_hub.model_info", lambda name, **_: pytest.fail(f"asked for {name}"))


def respelled(model=None, tokenizer=None, logged="private/model", warn=pytest.fail):
    record = {"request": {"model": logged, "messages": [logs.MESSAGES[0], REPLY]}, "response": REPLY}
    (trajectory,) = readers.read(logs.write(Path("log.jsonl"), [record]))
    return Speller(model, tokenizer, warn).respell(trajectory)


def test_a_name_tells_who_writes_raw_strings():
    raw = "zai-org/GLM-4.6 glm-4p5-air GLM-5 Qwen3-Coder-30B Qwen3.5-9B MiniMax-M2 Seed-OSS-36B DeepSeek-V3.2 Step-3.5"
    escaped = (
        "glm-4-9b chatglm-6b Qwen3-8B Qwen2.5-Coder MiniMax-M1 DeepSeek-V3.1 DeepSeek-V3-0324 sft-step-300 Kimi-K2"
    )
    assert [name for name in f"{raw} {escaped}".split() if style_by_name(name) == "xml"] == raw.split()


@pytest.mark.parametrize(
    ("template", "call", "form"),
    [
        (RAW, f"<sh>{COMMAND}", "raw"),
        (
            TURNS.replace("CALL", "{% generation %}{{ c.function.arguments | tojson }}{% endgeneration %}"),
            ARGUMENTS,
            "json",
        ),
        (TURNS.replace("CALL", "{{ '>' + c.function.arguments }}"), f">{ARGUMENTS}", "json"),
        (TURNS.replace("CALL", "{{ c.function.arguments }}"), ARGUMENTS, "json"),
        (RAW.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"), f"<sh>{COMMAND}", "raw"),
        (RAW.replace("<", "{{ raise_exception('one call') if loop.index > 1 }}<"), f"<sh>{COMMAND}", "raw"),
    ],
)
def test_a_template_spells_the_calls_in_replies_and_prompts(template, call, form):
    Path("tuned/chat_template.jinja").write_text(template)
    trajectory = respelled("tuned")
    assert trajectory.written(trajectory.calls[0]) == trajectory.calls[0].inputs[1].text == f"So.{call}{call}"
    assert trajectory.tool_call_format == form


@pytest.mark.parametrize("held", [RAW, [{"name": "default", "template": "x"}, {"name": "tool_use", "template": RAW}]])
def test_the_template_beside_a_tokenizer_is_used(held):
    Path("tuned/tokenizer.json").touch()
    Path("tuned/tokenizer_config.json").write_text(json.dumps({"chat_template": held}))
    trajectory = respelled(tokenizer="tuned/tokenizer.json")
    assert trajectory.written(trajectory.calls[0]).endswith(f"<sh>{COMMAND}")


def test_without_a_template_for_calls_the_served_model_decides_and_then_the_logs():
    Path("tuned/chat_template.jinja").write_text(TURNS.replace("CALL", ""))
    assert respelled(tokenizer="tuned", logged="zai-org/GLM-4.6").tool_call_format == "raw"
    assert respelled("tuned", logged="Qwen/Qwen2.5-Coder-32B").is_style_guessed
    assert respelled("tuned", logged="Qwen/Qwen2.5-Coder-32B").tool_call_format == "raw"
    assert respelled(logged="Qwen/Qwen2.5-Coder-32B").tool_call_format == "json"
    assert respelled("GLM-4.6").tool_call_format == "raw"
    Path("tuned/config.json").write_text('{"model_type": "glm4_moe"}')
    assert respelled("tuned").tool_call_format == "raw"


@pytest.mark.parametrize(
    ("template", "cause"), [("{{ messages.__class__.__name__ }}", "SecurityError"), ("{% if %}", "TemplateSyntaxError")]
)
def test_a_template_that_leaves_the_sandbox_or_is_broken_gets_a_warning(template, cause):
    Path("tuned/chat_template.jinja").write_text(template)
    warnings = []
    assert respelled("tuned", warn=warnings.append).template is None
    assert [cause in each for each in warnings] == [True]


def test_a_workload_keeps_the_spelling_that_it_states():
    (stated,) = readers.read(logs.write(Path("log.jsonl"), [logs.workload(model="GLM-4.6")]))
    assert Speller("GLM-4.6", None, pytest.fail).respell(stated).tool_call_format == "json"
