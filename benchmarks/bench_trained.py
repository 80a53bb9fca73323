"""Counts the steps that a trained model and a trained drafter take on the fast path, beside replay's forecast.

It runs on the CPU rig, whose times mean nothing. So the governor is off, a token's cost is fixed, and only steps count.
"""

import colorsys
import fnmatch
import inspect
import json
import multiprocessing
import os
import shlex
import string
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.table import Table

from agspec_adapters.vllm import engine_arguments
from agspec_cli.processes import start_sidecar, stop

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEPTH = 3
COST = "light"
MAX_TOKENS = 160
# The instructions are model-written. The code is Python's own, and is read from this interpreter.
EDITS: list[tuple[str, Any]] = [
    ("Rename the parameter s to text.", string.capwords),
    ("Add type hints to the parameters.", colorsys.rgb_to_yiq),
    ("Rename the variable result to matches.", fnmatch.filter),
    ("Raise a TypeError if s is not a string.", shlex.quote),
]
QUESTIONS = [
    "Explain to a new colleague why we review each other's code.",
    "What is the difference between a process and a thread?",
    "Write a short bug report for an app that crashes when the disk is full.",
    "When should a program use a hash table, and when a sorted list?",
]
REQUESTS = {
    "editing": [
        f"{change} Reply with the whole updated function.\n```python\n{inspect.getsource(function)}```"
        for change, function in EDITS
    ],
    "prose": QUESTIONS,
}
PROMPTS = [prompt for prompts in REQUESTS.values() for prompt in prompts]
METHODS = ("plain", "drafter", "agspec", "both")
WITH_AGSPEC = METHODS[2:]


@dataclass(frozen=True)
class Run:
    """`tokens`, `texts` and `steps` have an entry for each prompt."""

    tokens: list[list[int]]
    texts: list[str]
    steps: list[int]
    acceptance: list[float]
    """The acceptance rates are by position in a draft, as vLLM logs them."""


def revision_of(model: str) -> str:
    """Returns the commit of the files that the hub serves, since a mirror may lack the latest."""
    return Path(hf_hub_download(model, "config.json")).parent.name


def start_engine(method: str) -> Any:
    from vllm import LLM

    # The rig runs each graph to capture it, and warms up at the batch's limits, so both are kept small.
    arguments: dict[str, Any] = {
        "model": MODEL,
        "revision": revision_of(MODEL),
        "dtype": "float32",
        "max_model_len": 512,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 272,
        "kv_cache_memory_bytes": 2 << 30,
        "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "max_decode_cudagraph_capture_tokens": 128},
        "disable_log_stats": False,
    }
    if method in ("drafter", "both"):
        drafter = {"method": "draft_model", "model": DRAFTER, "revision": revision_of(DRAFTER)}
        arguments["speculative_config"] = drafter | {"num_speculative_tokens": DEPTH}
    return LLM(**engine_arguments(**arguments) if method in WITH_AGSPEC else arguments)


def decode(method: str) -> Run:
    """Decodes every prompt with one method. Each call needs a new process, since vLLM cannot start twice in one."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from vllm import SamplingParams

    llm = start_engine(method)
    keys = [str(number) for number in range(len(PROMPTS))]
    replies = {}
    steps: Counter[str] = Counter()
    for key, prompt in zip(keys, PROMPTS, strict=True):
        messages = [{"role": "user", "content": prompt}]
        text = llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        llm.llm_engine.add_request(key, text, SamplingParams(temperature=0, max_tokens=MAX_TOKENS))
        # The small graphs hold only one long draft, so AgSpec's edits run one at a time, as the forecast assumes.
        runs_alone = method in WITH_AGSPEC and prompt in REQUESTS["editing"]
        while (runs_alone or key == keys[-1]) and llm.llm_engine.has_unfinished_requests():
            for output in llm.llm_engine.step():
                replies[output.request_id] = output.outputs[0]
                steps[output.request_id] += 1
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    acceptance = []
    if method == "drafter":
        drafts = metrics["vllm:spec_decode_num_drafts"].value
        acceptance = [count / drafts for count in metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values]
    tokens = [list(replies[key].token_ids) for key in keys]
    return Run(tokens, [replies[key].text for key in keys], [steps[key] for key in keys], acceptance)


def run_apart(method: str, folder: Path) -> Run:
    """Returns the method's run, from a new process and with a new sidecar, which has learned nothing."""
    os.environ["AGSPEC_SOCKET"] = str(folder / f"{method}.sock")
    sidecar = start_sidecar(folder / f"{method}.sock", "--cost", COST)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(decode, method).result()
    finally:
        stop(sidecar)


def forecast(run: Run, folder: Path) -> dict[str, int]:
    """Returns the steps that `agspec replay --drafter` expects, from the run's acceptance rates and its text."""
    logs = folder / "logs"
    logs.mkdir()
    for number, (prompt, text) in enumerate(zip(PROMPTS, run.texts, strict=True)):
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
        (logs / f"{number}.json").write_text(json.dumps({"messages": messages}))
    rates = ",".join(f"{rate:.3f}" for rate in run.acceptance)
    command = [sys.executable, "-m", "agspec_cli.main", "replay", str(logs), "--drafter", rates, "--json"]
    figures = json.loads(subprocess.check_output([*command, "--tokenizer", MODEL, "--cost", COST], cwd=folder))
    sides = figures["costs"][COST]
    return {
        "plain": sides["drafter"]["tokens"],
        "drafter": sides["drafter"]["steps"],
        "both": sides["with_agspec"]["steps"],
    }


def main() -> None:
    os.environ.update(
        AGSPEC_GOVERNOR="0",
        AGSPEC_SELF_CHECK="0",
        AGSPEC_STEP_TIMEOUT_MS="2000",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_HOST_IP="127.0.0.1",
    )
    with tempfile.TemporaryDirectory(prefix="agspec-") as name:
        runs = {method: run_apart(method, Path(name)) for method in METHODS}
        expected = forecast(runs["drafter"], Path(name))
    if differing := [method for method, run in runs.items() if run.tokens != runs["plain"].tokens]:
        sys.exit(f"error: the tokens differ from plain vLLM's with: {', '.join(differing)}")

    rows = {
        kind: {method: sum(run.steps[PROMPTS.index(each)] for each in prompts) for method, run in runs.items()}
        for kind, prompts in (REQUESTS | {"all": PROMPTS}).items()
    }
    rows["forecast"] = expected
    table = Table("requests", *METHODS, "drafter / both", caption="Steps. Every method wrote the same tokens.")
    for kind, row in rows.items():
        table.add_row(kind, *(str(row.get(method, "")) for method in METHODS), f"{row['drafter'] / row['both']:.3f}")
    Console(width=120).print(table)
    print(json.dumps({"steps": rows, "acceptance": runs["drafter"].acceptance}))


if __name__ == "__main__":
    main()
