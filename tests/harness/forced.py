"""Forces an engine along a text, so that its logits can be compared with another's at every position."""

FORCING = "agspec_adapters.vllm.bench.forcing"


def forced_along(script):
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=len(script), logprobs=2, extra_args={"force": script})


def choices_in(results):
    """For each forced token, the model's own likeliest other token and its logit, less a constant."""
    steps = [step for result in results for step in result.outputs[0].logprobs]
    return [min((each.logprob, token) for token, each in step.items()) for step in steps]


def own_choices(llm, prompts, script):
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], forced_along(script), use_tqdm=False)
    assert [list(result.outputs[0].token_ids) for result in results] == [script] * len(prompts)
    return choices_in(results)


def gap(first, second):
    return max(abs(a - b) for (a, _), (b, _) in zip(first, second, strict=False))
