"""Time a decoding step of a 24B model with random weights on a GPU, against the tokens drafted.

It needs only PyTorch. The step is one CUDA graph, so it leaves out an engine's work on the CPU.
"""

import argparse
import json
import statistics
import sys
from typing import Any

import torch
from torch.nn import functional

# Mistral Small and Devstral Small have this shape.
LAYERS = 40
HIDDEN = 5120
MLP = 32768
HEADS = 32
KV_HEADS = 8
HEAD = 128
VOCAB = 131072
CASES = ((1, 8192), (16, 8192), (64, 2048))
"""A case is a batch size and a context length. In the last two, the cache fills what the weights leave of 80 GB."""
DRAFT_LENS = (0, 1, 2, 3, 4, 7, 11, 15, 23, 31, 47, 63)


def random(*shape: int) -> Any:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=0.02)


def forward(layers: list[list[Any]], head: Any, caches: list[Any], state: Any) -> Any:
    """Drafted tokens attend to the whole cache, their own slots included: a causal mask would save under 1%."""
    batch, width, _ = state.shape
    for (attend_in, attend_out, mlp_in, mlp_out), cache in zip(layers, caches, strict=True):
        mixed = functional.linear(functional.rms_norm(state, [HIDDEN]), attend_in)
        queries, new = mixed.split([HEADS * HEAD, 2 * KV_HEADS * HEAD], -1)
        cache[:, :, :, -width:] = new.view(batch, width, 2, KV_HEADS, HEAD).permute(2, 0, 3, 1, 4)
        # The heads that share keys go side by side, so the cache is read once, as in an engine's kernel.
        queries = queries.view(batch, width, KV_HEADS, -1).transpose(1, 2).reshape(batch, KV_HEADS, -1, HEAD)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            seen = functional.scaled_dot_product_attention(queries, cache[0], cache[1])
        seen = seen.reshape(batch, KV_HEADS, width, -1).transpose(1, 2).reshape(batch, width, -1)
        state = state + functional.linear(seen, attend_out)
        gate, up = functional.linear(functional.rms_norm(state, [HIDDEN]), mlp_in).chunk(2, -1)
        state = state + functional.linear(functional.silu(gate) * up, mlp_out)
    return functional.linear(functional.rms_norm(state, [HIDDEN]), head).argmax(-1)


def step_ms(repeats: int, *inputs: Any) -> float:
    forward(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward(*inputs)
    times = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=21)
    repeats = parser.parse_args().repeats
    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 75e9:
        sys.exit("error: this needs a CUDA GPU with 75 GB free")
    shapes = [((HEADS + 2 * KV_HEADS) * HEAD, HIDDEN), (HIDDEN, HEADS * HEAD), (2 * MLP, HIDDEN), (HIDDEN, MLP)]
    layers = [[random(*shape) for shape in shapes] for _ in range(LAYERS)]
    head = random(VOCAB, HIDDEN)

    print("batch  context  draft  step ms  cost a token")
    curves: dict[int, dict[int, float]] = {}
    for batch, context in CASES:
        caches = [random(2, batch, KV_HEADS, context, HEAD) for _ in range(LAYERS)]
        curve: dict[int, float] = {}
        curves[batch] = curve
        for draft_len in DRAFT_LENS:
            curve[draft_len] = round(step_ms(repeats, layers, head, caches, random(batch, draft_len + 1, HIDDEN)), 2)
            cost = f"{(curve[draft_len] / curve[0] - 1) / draft_len:.4f}" if draft_len else ""
            print(f"{batch:5}  {context:7}  {draft_len:5}  {curve[draft_len]:7.2f}  {cost:>12}")
        del caches
        torch.cuda.empty_cache()
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "step_ms": curves}))


if __name__ == "__main__":
    main()
