"""These teacher-forcing workers let many engines of a large model share one GPU, and start at once.

Layers share one cache, and take turns with two sets of weights. Those are far larger than a GPU's L2 cache, so a step
moves as many bytes as it would otherwise. The logits are then nonsense, and only the forcing makes the text right.
"""

import collections
import math
from collections.abc import Callable
from typing import Any

import torch

from agspec_adapters.vllm.bench import forcing

_SHARED_FROM = 4_000_000  # Weights with at least this many elements are shared.
_COPIES = 2  # This many weights of each shape have memory of their own.


class _SharedWeights(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._made: dict[Any, collections.deque[Any]] = collections.defaultdict(collections.deque)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = function(*args, **kwargs or {})
        if function is not torch.empty or made.ndim < 2 or math.prod(made.shape) < _SHARED_FROM:
            return made
        ring = self._made[made.shape, made.dtype, made.device]
        ring.append(made if len(ring) < _COPIES else ring.popleft())
        return ring[-1].detach()


class _Crowded:
    model_runner: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        from vllm.v1.worker.gpu import attn_utils

        with _SharedWeights():
            super().load_model(*args, **kwargs)  # type: ignore[misc]
        allocate = attn_utils.allocate_kv_cache

        def allocate_one_layer(config: Any, device: Any, *layout: Any, **options: Any) -> dict[str, Any]:
            options["allocate"] = lambda size: torch.empty(size, dtype=torch.int8, device="meta")
            views = allocate(config, device, *layout[:2], **options)
            return dict.fromkeys(views, torch.zeros_like(next(iter(views.values())), device=device))

        attn_utils.allocate_kv_cache = allocate_one_layer


class PlainWorker(_Crowded, forcing.PlainWorker):
    def time_steps(self) -> None:
        """Profiles again, since other engines were starting the first time. The device must be otherwise idle."""
        if self.model_runner.adaptive_verification:
            self.model_runner.profile_adaptive_verification()


class AgSpecWorker(_Crowded, forcing.AgSpecWorker):
    def _begin_serving(self) -> None:
        """Does nothing, since serving begins in `time_steps`."""

    def time_steps(self) -> None:
        """Runs the start-up self-check, which compares steps with drafts against plain decoding and times them to price
        drafted tokens. Only the timings are wanted, as the logits are nonsense.
        """
        from agspec_adapters.vllm.worker.self_check.reference import Reference

        Reference.fault = lambda *_: ""  # type: ignore[method-assign]
        Reference.proposal = lambda *_: []  # type: ignore[method-assign]
        super()._begin_serving()
