"""Has vLLM configure an engine as it would on a Hopper GPU, but without torch.compile."""

# The CPU's platform would switch these off, the last three only for MLA.
_AS_ON_A_GPU = {
    "compilation_config": ["cudagraph_capture_sizes"],
    "scheduler_config": ["async_scheduling", "enable_chunked_prefill", "max_num_batched_tokens"],
    "cache_config": ["enable_prefix_caching"],
}


def configure_as_a_gpu(platform):
    update = platform.check_and_update_config

    def update_and_keep(config):
        from vllm.config import CompilationMode

        kept = [(getattr(config, part), name) for part, names in _AS_ON_A_GPU.items() for name in names]
        values = [getattr(part, name) for part, name in kept]
        config.compilation_config.mode = CompilationMode.NONE
        update(config)
        for (part, name), value in zip(kept, values, strict=True):
            setattr(part, name, value)
        # It would drop piecewise graphs, as nothing is compiled.
        type(config)._normalize_piecewise_cudagraph_mode = lambda *args, **kwargs: None

    from agspec_adapters.vllm.setup import recurrent

    recurrent.runs_gpu_kernels = lambda config: str(config.model_config.dtype) != "torch.bfloat16"  # See `gdn`.
    platform.check_and_update_config = staticmethod(update_and_keep)
    platform.support_static_graph_mode = staticmethod(lambda: True)
    platform.graph_pool_handle = staticmethod(lambda: (0, 1))
