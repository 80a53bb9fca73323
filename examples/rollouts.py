"""Runs groups of rollouts on an engine in this process, as an RL trainer does. docs/agents.md is the guide."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from agspec_adapters.vllm import engine_arguments

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = ["Write a Python function that reverses a string.", "Write a Python function that adds two numbers."]
ROLLOUTS = 3


def rollout(llm: Any, prompt: list[int], group: str) -> list[int]:
    from vllm import SamplingParams

    # The secret names one rollout, so send it with every turn. Rollouts of one group draft from each other's text.
    tags = {"agspec_secret": secrets.token_hex(16), "agspec_group": group}
    # The request is greedy only because the CPU build gets no drafts for sampled requests. A GPU does get them.
    params = SamplingParams(temperature=0, max_tokens=48, logprobs=1, extra_args=tags)
    return list(llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0].outputs[0].token_ids)


def accepted_tokens(llm: Any) -> int:
    return sum(each.value for each in llm.get_metrics() if each.name == "vllm:spec_decode_num_accepted_tokens")


def train() -> None:
    from vllm import LLM

    small = {"max_model_len": 512, "kv_cache_memory_bytes": 1 << 28, "dtype": "float32", "enforce_eager": True}
    revision = Path(hf_hub_download(MODEL, "config.json")).parent.name  # A mirror may lack the latest revision.
    llm = LLM(**engine_arguments(model=MODEL, revision=revision, **small, disable_log_stats=False))
    for task in TASKS:
        messages = [{"role": "user", "content": task}]
        prompt = llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        group = secrets.token_hex(16)
        for number in range(ROLLOUTS):
            before = accepted_tokens(llm)
            tokens = rollout(llm, prompt, group)
            print(f"rollout {number}: {accepted_tokens(llm) - before} of {len(tokens)} tokens came from drafts")
        # A trainer would load new weights here. The sidecar holds only text, so it needs no notice.
        llm.reset_prefix_cache()
    llm.llm_engine.engine_core.shutdown()


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="agspec-") as folder:
        socket = Path(folder, "sidecar.sock")
        os.environ.update(AGSPEC_SOCKET=str(socket), VLLM_HOST_IP="127.0.0.1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        with subprocess.Popen([Path(sys.executable).with_name("agspec-sidecar"), "run"]) as sidecar:
            try:
                while not socket.exists() and sidecar.poll() is None:
                    time.sleep(0.05)
                train()
            finally:
                sidecar.terminate()


if __name__ == "__main__":
    main()
