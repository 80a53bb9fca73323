"""The load format `random`. vLLM's dummy weights are so small that a model ignores its context; these are not."""

import zlib

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    @torch.no_grad()
    def load_weights(self, model, model_config):
        for name, weight in model.named_parameters():
            if weight.is_floating_point() and weight.device.type != "meta":
                drawn = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
                if "A_log" in name:
                    weight.copy_(drawn / 10 - 3)  # A recurrent state that fades slowly shows a wrong roll-back.
                elif name.endswith("mixer.A"):
                    weight.copy_(-(drawn / 10 - 3).exp())  # Mamba 2 keeps the same rate, already exponentiated.
                elif weight.ndim == 1:
                    weight.copy_(drawn / 10 + ("norm" in name and "bias" not in name))
                else:
                    weight.copy_(drawn / weight.shape[-1] ** 0.5)
