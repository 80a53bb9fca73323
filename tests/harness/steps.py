"""Which graph each step replays, and what a model drafter proposes. Workers write it to a file for the test."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

from rig.patching import wraps


class Log:
    def __init__(self, folder, monkeypatch):
        """For the engines that start from now on."""
        self._path = folder / "steps.jsonl"
        monkeypatch.setenv("AGSPEC_TEST_STEPS", str(self._path))

    def take(self):
        """The events since the last call, as lists by kind."""
        found = SimpleNamespace(model=[], drafter=[], idle=[], logits=[], proposal=[])
        for event in map(json.loads, self._path.read_text().splitlines()):
            getattr(found, event.pop("kind")).append(SimpleNamespace(**event))
        self._path.write_text("")
        return found


def replayed_fraction(steps, mode):
    """Of the steps that only decode, unless vLLM itself has cut a model drafter's tokens at `max_model_len`."""
    decoding = [step for step in steps if step.decodes and not step.cuts_drafter]
    assert len(decoding) >= 10
    return sum(step.mode == mode for step in decoding) / len(decoding)


def record():
    from vllm.v1.worker.gpu import cudagraph_utils, model_runner

    runner_class, now = (
        model_runner.GPUModelRunner,
        SimpleNamespace(step=None, dummy=False, has_prompt=False, cuts_drafter=False),
    )

    def write(kind, **event):
        with Path(os.environ["AGSPEC_TEST_STEPS"]).open("a") as file:
            file.write(json.dumps(event | {"kind": kind}) + "\n")

    @wraps(runner_class, "gather_batch_req_state")
    def _(gather, *args):
        batch, uniform = gather(*args)
        now.has_prompt = bool(batch and batch.has_prefill)
        return batch, uniform

    @wraps(model_runner, "dispatch_cg_and_sync_dp")
    def _(dispatch, manager, requests, tokens, uniform, *args, **kwargs):
        shape, agreed = dispatch(manager, requests, tokens, uniform, *args, **kwargs)
        now.step = {
            "decodes": not now.has_prompt,
            "requests": requests,
            "tokens": tokens,
            "cuts_drafter": now.cuts_drafter,
        }
        graph = {"mode": shape.cg_mode.name, "padded": shape.num_tokens, "query_len": shape.uniform_token_count}
        write("idle" if now.dummy else "model", **now.step, **graph)
        return shape, agreed

    @wraps(cudagraph_utils.CudaGraphManager, "dispatch")
    def _(dispatch, manager, *args, **kwargs):
        shape = dispatch(manager, *args, **kwargs)
        if not isinstance(manager, cudagraph_utils.ModelCudaGraphManager) and now.step:
            write("drafter", mode=shape.cg_mode.name, **now.step)
        return shape

    @wraps(runner_class, "execute_model")
    def _(execute, runner, step, *args, **kwargs):
        now.dummy = kwargs.get("dummy_run", False)
        depth = runner.speculator.num_speculative_steps if hasattr(runner.speculator, "model") else 0
        longest = max(step.scheduled_cached_reqs.num_computed_tokens, default=0)
        now.cuts_drafter = bool(depth) and longest + 1 + depth >= runner.max_model_len
        return execute(runner, step, *args, **kwargs)

    @wraps(runner_class, "sample_tokens")
    def _(sample, runner, *args):
        batch, states = runner.execute_model_state.input_batch, runner.req_states
        write("logits", rows=len(batch.logits_indices), drafts=batch.num_draft_tokens)
        output = sample(runner, *args)
        for slot in batch.idx_mapping_np if hasattr(runner.speculator, "model") else ():
            tokens = states.draft_tokens[slot, : runner.speculator.num_speculative_steps].tolist()
            text = states.all_token_ids.gpu[slot, : int(states.total_len.gpu[slot])].tolist()
            write("proposal", text=text, tokens=tokens)
        return output
