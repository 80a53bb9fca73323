"""The speculative method `agspec`. Every vLLM process loads this, so it imports no worker code."""

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig


class Config(SpeculatorConfig):
    speculator_class = "agspec_adapters.vllm.v2.Speculator"
