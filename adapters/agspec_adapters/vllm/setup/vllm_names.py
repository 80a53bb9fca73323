"""Lists the names and signatures that the plugin needs from vLLM, which calls them non-public and may change any.

They are checked only on a release that is newer than any tested, and then before any weights load.
"""

import ast
import functools
import inspect
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

from agspec_adapters.vllm import cpu_build, versions
from agspec_adapters.vllm.settings import UnsupportedSetupError, plugin_settings

_GPU = "vllm.v1.worker.gpu"
_DRAFTERS = "vllm.v1.worker.gpu.spec_decode"
# `name(a b)` means that the first parameters are `a` and `b`. `name(* a)` means that `a` is a parameter anywhere.
NAMES = {
    "vllm.config:VllmConfig": "_set_cudagraph_sizes max_concurrent_batches num_lookahead_tokens",
    "vllm.config:CompilationConfig": """cudagraph_capture_sizes decode_cudagraph_capture_request_sizes
        max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens""",
    "vllm.config.compilation": "decode_cudagraph_capture_max_tokens varlen_decode_cudagraph_capture_grid",
    "vllm.config.speculative": "_METHOD_SPECIFIC_OPTIONS",
    "vllm.entrypoints.cli.serve:ServeSubcommand": "validate(args) subparser_init(subparsers)",
    "vllm.sampling_params:SamplingParams": "verify(model_config speculative_config) eos_token_id extra_args",
    "vllm.sampling_params:BeamSearchParams": "configure_logprobs(sampling_params config)",
    "vllm.v1.attention.backends.mamba_attn:BaseMambaAttentionMetadataBuilder": """build(* num_accepted_tokens)
        build_for_cudagraph_capture(common_attn_metadata)""",
    "vllm.v1.core.sched.async_scheduler:AsyncScheduler": """add_request schedule update_from_output(scheduler_output
        model_runner_output) update_draft_token_ids _free_request(request) dynamic_sd_lookup num_spec_tokens
        max_num_scheduled_tokens max_num_running_reqs running waiting""",
    "vllm.v1.core.sched.output:SchedulerOutput": """make_empty scheduled_spec_decode_tokens num_scheduled_tokens
        total_num_scheduled_tokens num_spec_tokens_to_schedule""",
    "vllm.v1.core.sched.output:NewRequestData": "prefill_token_ids prompt_len",
    "vllm.v1.outputs:ModelRunnerOutput": "num_drafted_tokens_per_req num_verified_tokens_per_req",
    "vllm.v1.request:Request": """cache_salt spec_token_ids num_output_placeholders is_prefill_chunk
        use_structured_output""",
    "vllm.v1.worker.gpu_worker": "_min_across_ranks",
    "vllm.v1.worker.gpu_worker:Worker": """load_model determine_available_memory initialize_from_config
        compile_or_warm_up_model extend_kv_cache execute_model(scheduler_output) sample_tokens take_draft_token_ids
        _maybe_activate_jit_monitor""",
    f"{_GPU}.model_runner": "sort_batch_req_ids(num_tokens_per_req draft_tokens decode_query_len)",
    f"{_GPU}.model_runner:GPUModelRunner": """initialize_kv_cache capture_model execute_model(scheduler_output)
        execute_model(* dummy_run) prepare_inputs(scheduler_output batch_req_state batch_desc) attn_groups batch_sharder
        cudagraph_manager decode_query_len execute_model_state kv_caches rejection_sampler req_states speculator""",
    f"{_GPU}.async_utils:AsyncOutput": "copy_event model_runner_output num_sampled_tokens_np sampled_token_ids",
    f"{_GPU}.cudagraph_utils:CudaGraphManager": """dispatch(* max_query_len) release_graphs _init_candidates _candidates
        _capture_descs _decode_descs _graphs_captured decode_max_reqs decode_query_len decode_request_sizes
        varlen_decode""",
    f"{_GPU}.cudagraph_utils:BatchExecutionDescriptor": "cg_mode max_query_len num_reqs num_tokens uniform_token_count",
    f"{_GPU}.input_batch:InputBatch": "decode_graph_eligible max_query_len num_draft_tokens_per_req",
    f"{_GPU}.states:RequestState": "draft_tokens num_computed_tokens req_id_to_index",
    f"{_GPU}.warmup": "_warmup_block_counter(model_runner)",
    f"{_GPU}.sample.sampler:Sampler": """trace_replay_state
        apply_sampling_params(logits expanded_idx_mapping idx_mapping idx_mapping_np pos)
        sample(logits expanded_idx_mapping idx_mapping idx_mapping_np pos input_ids expanded_local_pos
        seq_lens_upper_bound_np return_logprobs)""",
    f"{_GPU}.sample.states:SamplingStates": "seeds_set temperature",
    f"{_DRAFTERS}": "init_speculator(vllm_config device req_states)",
    f"{_DRAFTERS}.rejection_sampler:RejectionSampler": """enable_adaptive_verification _verify(logits draft_logits
        draft_sampled pos cu_num_logits idx_mapping idx_mapping_np expanded_idx_mapping expanded_local_pos
        seq_lens_upper_bound_np)""",
    f"{_DRAFTERS}.speculator": "build_attn_metadata(* max_query_len)",
    f"{_DRAFTERS}.speculator:BaseSpeculator": "propose(input_batch) propose(* num_speculative_tokens) reset_state",
    f"{_DRAFTERS}.speculator_config": "SpeculatorConfig register_speculative_method",
    f"{_DRAFTERS}.dflash.speculator:DFlashSpeculator": "_aux_staging _num_graph_context_tokens(num_reqs)",
    f"{_DRAFTERS}.multi_module_mtp.speculator": "MultiModuleMTPSpeculator",
    f"{_DRAFTERS}.standalone_ar.speculator:StandaloneARSpeculator": """prefill_cudagraph_manager
        _build_attn_metadata(* batch_desc)""",
}


def check(version: str) -> None:
    if not versions.is_newer(version) or plugin_settings().allow_untested_vllm:
        return
    if found := changes():
        raise UnsupportedSetupError(
            f"vLLM {version} has changed what AgSpec depends on: {'; '.join(found)}. {versions.INSTALL_ADVICE}"
        )


@functools.cache
def changes() -> list[str]:
    cpu_build.import_worker_first()  # vLLM's CPU worker patches the modules that this check imports.
    return [change for owner, members in NAMES.items() for change in _changes_in(owner, members)]


def _changes_in(name: str, members: str) -> Iterator[str]:
    try:
        owner = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        yield f"{name} is gone ({error})"
        return
    for member, listed in re.findall(r"(\w+)(?:\(([^)]*)\))?", members):
        if not (hasattr(owner, member) or member in _instance_attributes(owner)):
            yield f"{name} has no {member}"
        elif wanted := listed.split():
            found = [each for each in inspect.signature(getattr(owner, member)).parameters if each != "self"]
            matches = set(wanted[1:]) <= set(found) if wanted[0] == "*" else found[: len(wanted)] == wanted
            if not matches:
                yield f"{name}.{member} takes ({', '.join(found)}), not ({', '.join(wanted)}, ...)"


@functools.cache
def _instance_attributes(owner: Any) -> set[str]:
    """Returns the attributes that vLLM's classes among the bases of `owner` declare or assign."""
    bases = [base for base in getattr(owner, "__mro__", ()) if base.__module__.startswith("vllm.")]
    nodes = (node for base in bases for node in ast.walk(ast.parse(inspect.getsource(base))))
    assigned = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    return assigned.union(*map(inspect.get_annotations, bases))
