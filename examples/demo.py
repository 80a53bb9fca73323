"""Rewrite a file with a real model on real vLLM, with and without AgSpec, and compare."""

import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.text import Text

from agspec_adapters import Session
from agspec_adapters.vllm import engine_arguments
from agspec_adapters.vllm.versions import installed_version
from agspec_cli.processes import start_sidecar, stop
from agspec_core.corpora.live import Corpus
from agspec_core.text.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATH = "inventory.py"
FILE = '''\
class Inventory:
    """Tracks how many units of each product are in the warehouse."""

    def __init__(self):
        self.stock = {}
        self.reserved = {}

    def receive(self, product, count):
        if count <= 0:
            raise ValueError("a delivery must contain at least one unit")
        self.stock[product] = self.stock.get(product, 0) + count

    def available(self, product):
        return self.stock.get(product, 0) - self.reserved.get(product, 0)

    def reserve(self, product, count):
        if count > self.available(product):
            raise ValueError("not enough units to reserve")
        self.reserved[product] = self.reserved.get(product, 0) + count

    def ship(self, product):
        if product not in self.reserved:
            raise ValueError("units must be reserved before they ship")
        self.stock[product] -= self.reserved.pop(product)

    def low_stock(self, threshold=5):
        return sorted(name for name in self.stock if self.available(name) < threshold)
'''
# Like most coding agents, the demo shows the file with line numbers, which the model will not write.
VIEW = "".join(f"{number}|{line}" for number, line in enumerate(FILE.splitlines(keepends=True), 1))
# A model this small explains the file unless its answer is started for it.
ANSWER_START = 'class Warehouse:\n    """'
PROMPT = (
    f"<|im_start|>user\nRename the class Inventory to Warehouse in {PATH}, and change nothing else.\n"
    f"```python\n{VIEW}```<|im_end|>\n"
    f"<|im_start|>assistant\nHere is the updated file:\n```python\n{ANSWER_START}"
)
STYLES = {Corpus.NONE: "", Corpus.SESSION: "cyan", Corpus.WORKSPACE: "green"}


@dataclass(frozen=True)
class Draft:
    tokens: list[int]
    corpus: Corpus


@dataclass(frozen=True)
class Run:
    tokens: list[int]
    seconds: float
    drafts: dict[int, Draft]
    """Each draft is keyed by the position in the output where it starts."""


def decode(with_agspec: bool, log: Path) -> Run:
    """Returns a timed run. Each call needs a process of its own, since vLLM cannot start twice in one."""
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    from vllm import LLM, SamplingParams

    # In float32, verifying many tokens at once rounds closely enough to decoding them one by one.
    arguments: dict[str, Any] = {
        "model": MODEL,
        # A mirror may lack the latest revision.
        "revision": Path(hf_hub_download(MODEL, "config.json")).parent.name,
        "dtype": "float32",
        "enforce_eager": True,
        "max_model_len": 2048,
        "max_num_seqs": 1,
        "kv_cache_memory_bytes": 1 << 29,
    }
    if with_agspec:
        # The demo uses the synchronous mode, since `watch_drafts` reads the drafts in that mode's scheduler.
        arguments = engine_arguments(**arguments, async_scheduling=False)
    llm = LLM(**arguments)
    llm.generate("one two one two one two", SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)  # Warm up.
    params = SamplingParams(temperature=0, max_tokens=400, stop_token_ids=llm.get_tokenizer().encode("```"))
    if not with_agspec:
        return timed(llm, params, {})

    with Session() as session:
        session.open_file(PATH, FILE)
        params.extra_args = session.tag()["extra_body"]["vllm_xargs"]
        return timed(llm, params, watch_drafts(llm))


def timed(llm: Any, params: Any, drafts: dict[int, Draft]) -> Run:
    start = time.perf_counter()
    (result,) = llm.generate(PROMPT, params, use_tqdm=False)
    return Run(list(result.outputs[0].token_ids), time.perf_counter() - start, drafts)


def watch_drafts(llm: Any) -> dict[int, Draft]:
    """Returns a dict that fills with the scheduler's drafts as it runs. The drafts serve only to colour the output."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    collect = scheduler._sync.collect
    seen: dict[int, Draft] = {}

    def collect_and_note() -> dict[str, list[int]]:
        drafts: dict[str, list[int]] = collect()
        for key, tokens in drafts.items():
            # The sidecar's last answer says where each request's draft was copied from, and there is one request.
            corpus = Corpus(scheduler._sync.link.last_answer.corpora[0])
            seen[scheduler.requests[key].num_output_tokens] = Draft(tokens, corpus)
        return drafts

    scheduler._sync.collect = collect_and_note
    return seen


def sources(run: Run) -> list[Corpus]:
    """Returns each token's source: the workspace (opened files), the session (prompt and reply) or none."""
    found = [Corpus.NONE] * len(run.tokens)
    for start, draft in run.drafts.items():
        for position, token in enumerate(draft.tokens, start):
            if run.tokens[position : position + 1] != [token]:
                break
            found[position] = draft.corpus
    return found


def show(console: Console, run: Run) -> None:
    tokenizer = load_tokenizer(MODEL)
    corpora = sources(run)
    coloured = console.color_system is not None
    text = Text.assemble((ANSWER_START, "dim"))
    for corpus, group in itertools.groupby(zip(corpora, run.tokens, strict=True), key=lambda pair: pair[0]):
        piece = tokenizer.decode([token for _, token in group])
        text.append(piece if coloured or not corpus else f"«{corpus.name[0].lower()}:{piece}»", STYLES[corpus])
    console.print(text)
    console.print()
    for corpus, style in STYLES.items():
        label = f"drafted from the {corpus.name.lower()} corpus" if corpus else "decoded by the model"
        mark = "" if coloured or not corpus else f" «{corpus.name[0].lower()}:…»"
        console.print(f"{corpora.count(corpus):4} tokens {label}{mark}", style=style)


def run_apart(with_agspec: bool, log: Path) -> Run:
    try:
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
            return pool.submit(decode, with_agspec, log).result()
    except Exception:
        print(log.read_text(), file=sys.stderr)
        raise


def main() -> int:
    console = Console(highlight=False, soft_wrap=True)
    with tempfile.TemporaryDirectory(prefix="agspec-") as folder:
        socket = Path(folder, "sidecar.sock")
        log = Path(folder, "vllm.log")
        os.environ.update(AGSPEC_SOCKET=str(socket), VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1")
        console.print(f"Task: rename a class in {PATH}. Model: {MODEL} on vLLM {installed_version()}.")
        console.print("Starting plain vLLM…")
        plain = run_apart(False, log)
        console.print("Starting the sidecar, and vLLM with AgSpec…")
        with Path(folder, "sidecar.log").open("wb") as sidecar_log:
            sidecar = start_sidecar(socket, log=sidecar_log)
        try:
            drafted = run_apart(True, log)
        finally:
            stop(sidecar)

    console.rule()
    show(console, drafted)
    console.rule()
    for name, run in (("plain", plain), ("AgSpec", drafted)):
        console.print(f"{name:>6}: {len(run.tokens)} tokens in {run.seconds:.2f} s, prefill included")
    if drafted.tokens != plain.tokens:
        console.print("THE OUTPUTS DIFFER", style="bold red")
        return 1
    console.print(f"identical output, {plain.seconds / drafted.seconds:.2f}x faster", style="bold")
    return 0


if __name__ == "__main__":
    sys.exit(main())
