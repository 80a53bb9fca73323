"""Faults that a GPU might have in store. AGSPEC_TEST_FAULT plants one in each worker."""

import os
import signal

import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager, ModelCudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from rig.patching import wraps

BAD_DRAFT_LEN = 12  # Not one of the lengths at which kernels are known to change.


def wrong_logits_at_one_length():
    @wraps(GPUModelRunner, "sample")
    def _(sample, runner, hidden, batch, *args):
        for end, length in zip(batch.query_start_loc_np[1:], batch.num_scheduled_tokens, strict=False):
            if batch.num_draft_tokens and length == 1 + BAD_DRAFT_LEN:
                hidden[end - 2] = hidden[end - 3]
        return sample(runner, hidden, batch, *args)


def wrong_graphs_for_drafts():
    @wraps(ModelCudaGraphManager, "run_fullgraph")
    def _(replay, manager, shape):
        hidden = replay(manager, shape)
        return hidden if shape.uniform_token_count == 1 else hidden.roll(1, 0)


def fresh_tensor():
    """In place of a static buffer, which the graphs go on reading."""

    @wraps(GPUModelRunner, "prepare_inputs")
    def _(prepare, runner, *args):
        runner.input_buffers.positions = runner.input_buffers.positions.clone()
        return prepare(runner, *args)


def drafters_graphs_do_nothing():
    @wraps(CudaGraphManager, "run_fullgraph")
    def _(replay, manager, shape):
        if isinstance(manager, ModelCudaGraphManager):
            replay(manager, shape)


def exception_in_capture():
    @wraps(CudaGraphManager, "_warmup_for_capture")
    def _(warm_up, manager, forward):
        if len(manager.graphs) == 1 and any(shape.max_query_len for shape in manager.graphs):
            raise RuntimeError("operation not permitted when stream is capturing")
        warm_up(manager, forward)


def crash_in_graphs_for_drafts():
    @wraps(ModelCudaGraphManager, "run_fullgraph")
    def _(replay, manager, shape):
        if shape.uniform_token_count != 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return replay(manager, shape)


def crash_at_any_draft():
    @wraps(GPUModelRunner, "execute_model")
    def _(execute, runner, step, *args, **kwargs):
        if step.scheduled_spec_decode_tokens:
            os.kill(os.getpid(), signal.SIGKILL)
        return execute(runner, step, *args, **kwargs)


def coarse_rounding(size=0.25):
    """Every pass is off by its own noise, as with 4-bit activations."""

    @wraps(LogitsProcessor, "forward")
    def _(forward, *args, **kwargs):
        logits = forward(*args, **kwargs)
        return logits + size * logits.std() * torch.randn_like(logits)


def rounding_as_large_as_a_fault():
    coarse_rounding(size=3)


def prompt_sorted_before_decodes():
    from agspec_adapters.vllm.patches import batch_order

    batch_order.put_decodes_first = lambda: None


def seeds_verified_by_chance():
    from agspec_adapters.vllm.patches import seeds

    seeds.verify_by_sampling = lambda verifier: None


def no_commit():
    from agspec_adapters.vllm.patches.single_state.commit import Commit

    Commit.__call__ = lambda commit, step: None


def gates_not_kept():
    """Only the check of whole steps can see this."""
    from agspec_adapters.vllm.patches.single_state import layout

    layout._keeping_gates = lambda forward, name, gates: forward


def slow_commit():
    from agspec_adapters.vllm.patches.single_state import check
    from agspec_adapters.vllm.patches.single_state.commit import Commit

    check._SLOWER = 3

    @wraps(Commit, "__call__")
    def _(commit, *args):
        for _ in range(1 + 9 * (len(args[0]._offsets) > 1)):
            commit(*args)


FAULTS = {
    fault.__name__: fault
    for fault in (
        wrong_logits_at_one_length,
        wrong_graphs_for_drafts,
        fresh_tensor,
        drafters_graphs_do_nothing,
        exception_in_capture,
        crash_in_graphs_for_drafts,
        crash_at_any_draft,
        coarse_rounding,
        rounding_as_large_as_a_fault,
        prompt_sorted_before_decodes,
        seeds_verified_by_chance,
        no_commit,
        gates_not_kept,
        slow_commit,
    )
}
