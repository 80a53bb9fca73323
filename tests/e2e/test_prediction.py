"""OpenAI's own client sends a Predicted Output to a real model."""

import re
import runpy

import pytest

from agspec_core.text.tokenizer import load_tokenizer
from harness import ROOT, SMOL, servers, smol_revision

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

DEMO = runpy.run_path(ROOT / "examples/demo.py")
# A model this small explains the file unless its answer is started for it.
MESSAGES = [
    {"role": "user", "content": f"Rename the class Inventory to Warehouse, and change nothing else.\n{DEMO['FILE']}"},
    {"role": "assistant", "content": f"Here is the updated file:\n```python\n{DEMO['ANSWER_START']}"},
]
GOES_ON = {"continue_final_message": True, "add_generation_prompt": False}


def test_a_rewrite_takes_a_quarter_of_the_steps_and_is_the_same_text(folder):
    import openai  # It comes with vLLM.

    flags = "--load-format", "auto", "--worker-cls", "auto", "--max-model-len", "1024", "--agspec-cost", "light"
    flags += "--agspec-cap", "64"  # The tests' small cache would narrow it.
    with servers.serving(folder, *flags, "--revision", smol_revision(), model=SMOL) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        asked = {"model": "stand-in", "messages": MESSAGES, "temperature": 0, "max_tokens": 240, "extra_body": GOES_ON}

        def complete(**more):
            """With the engine's steps."""
            before = steps()
            return client.chat.completions.create(**asked, **more), steps() - before

        def steps():
            metrics = servers.LOOPBACK.open(f"{server.url}/metrics").read().decode()
            return float(re.search(r"^vllm:iteration_tokens_total_count\S* (\S+)", metrics, re.MULTILINE)[1])

        plain, plain_steps = complete(extra_headers={"X-AgSpec-Off": "1"})
        unpredicted_steps = complete()[1]
        text = plain.choices[0].message.content
        prediction = {"type": "content", "content": text.replace("return", "yield", 1)}
        predicted, predicted_steps = complete(prediction=prediction)
        print(f"steps: {plain_steps} plain, {unpredicted_steps} without a prediction, {predicted_steps} with")
        assert predicted.choices[0].message.content == text
        assert predicted_steps <= plain_steps / 4
        assert predicted_steps < unpredicted_steps

        counts = predicted.usage.completion_tokens_details
        predicted_len = len(load_tokenizer(SMOL).encode(prediction["content"]))
        assert (counts.accepted_prediction_tokens, counts.rejected_prediction_tokens) == (predicted_len - 1, 1)
        *_, last = complete(prediction=prediction, stream=True, stream_options={"include_usage": True})[0]
        assert last.usage.completion_tokens_details == counts
