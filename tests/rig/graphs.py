"""CUDA graphs.

A graph here is the forward pass that vLLM prepared for capture, with the Python values and the views of static buffers
of that time. A replay runs it again, so a step's inputs reach it only through those buffers, as on a GPU. A piecewise
step runs eagerly, but padded as its graph would be.
"""

import contextlib
from types import SimpleNamespace

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import cudagraph_utils, model_runner

from rig.patching import wraps


class Graph:
    capturing = replaying = forward = None

    def replay(self):
        Graph.replaying = self
        try:
            self.forward(CUDAGraphMode.FULL)
        finally:
            Graph.replaying = None


@contextlib.contextmanager
def _capture_into(graph, *args, **kwargs):
    Graph.capturing = graph
    try:
        yield
    finally:
        Graph.capturing = None


@wraps(cudagraph_utils.CudaGraphManager, "capture")
def _(capture, self, create_forward, *args, **kwargs):
    def create_recorded(shape):
        forward = create_forward(shape)

        def record_or_run(mode):
            if Graph.capturing:
                Graph.capturing.forward = forward  # As on a GPU, capturing computes nothing.
            else:
                forward(mode)

        return record_or_run

    capture(self, create_recorded, *args, **kwargs)


torch.cuda.CUDAGraph, torch.cuda.graph = Graph, _capture_into
cudagraph_utils.graph_capture = lambda *args: contextlib.nullcontext(SimpleNamespace(stream=None))
cudagraph_utils.has_compiled_submodule = model_runner.has_compiled_submodule = lambda model: True
model_runner.lock_workspace = lambda: None  # The CPU worker has none.
