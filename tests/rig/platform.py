"""Has vLLM configure an engine as it would on a Hopper GPU, but without torch.compile."""


def configure_as_a_gpu(platform):
    update = platform.check_and_update_config

    def update_and_keep(config):
        from vllm.config import CompilationMode

        scheduling, compilation = config.scheduler_config, config.compilation_config
        kept = scheduling.async_scheduling, compilation.cudagraph_capture_sizes
        compilation.mode = CompilationMode.NONE
        update(config)
        scheduling.async_scheduling, compilation.cudagraph_capture_sizes = kept
        # It would drop piecewise graphs, as nothing is compiled.
        type(config)._normalize_piecewise_cudagraph_mode = lambda *args, **kwargs: None

    from agspec_adapters.vllm.setup import recurrent

    recurrent.runs_gpu_kernels = lambda config: str(config.model_config.dtype) != "torch.bfloat16"  # See `gdn`.
    platform.check_and_update_config = staticmethod(update_and_keep)
    platform.support_static_graph_mode = staticmethod(lambda: True)
    platform.graph_pool_handle = staticmethod(lambda: (0, 1))
