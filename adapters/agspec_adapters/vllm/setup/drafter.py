"""Keeps the user's model drafter inside AgSpec's speculative configuration. Imports no vLLM.

vLLM's `num_speculative_tokens` is both how many tokens the drafter proposes (depth) and how many a step can verify
(width). The engine's configuration holds the width, and the drafter is built from a copy that holds its depth.
"""

import copy
import json
from collections.abc import Mapping
from typing import Any

from agspec_adapters.vllm.settings import UnsupportedSetupError

OPTION = "drafter"
"""This key of `speculator_options` holds the user's own speculative configuration."""
OWN_FIELDS = "drafter_fields"
"""Once vLLM has read the user's configuration, this key holds the drafter's values of the fields that we replace."""
_WITHOUT_A_MODEL = ("ngram", "ngram_gpu", "[ngram]", "suffix", "custom_class", "extract_hidden_states")
_WITH_THE_TARGET = ("single_forward", "double_forward")
_ONLY_PREFILLS = ("prefill_context_kv_only", "prefill_skip_draft_verification")
_MTP_LAYER_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_MTP_DEPTH = 3


def check(given: Mapping[str, Any]) -> None:
    if given.get("method") in _WITH_THE_TARGET:
        raise UnsupportedSetupError(
            f"AgSpec cannot add to {given['method']}, which drafts with the model itself; run it with `vllm serve`"
        )
    if given.get("method") in _WITHOUT_A_MODEL or given.get("model") in _WITHOUT_A_MODEL:
        raise UnsupportedSetupError(
            "remove --speculative-config: AgSpec adds to a model drafter, and takes the place of any other"
        )
    if given.get("draft_sample_method", "greedy") != "greedy":
        raise UnsupportedSetupError(
            'set "draft_sample_method": "greedy" in --speculative-config: a sampled draft is verified by the '
            "drafter's own probabilities, which say nothing of the tokens that AgSpec puts in"
        )
    check_verifies(given)


def check_verifies(speculation: Mapping[str, Any]) -> None:
    for option in _ONLY_PREFILLS:
        if speculation.get(option):
            raise UnsupportedSetupError(
                f"with {option} this engine only prefills, so AgSpec has nothing to add; run it with `vllm serve`"
            )


def for_own_head(model_config: Mapping[str, Any]) -> str:
    """Returns the `--speculative-config` for the MTP head in a config.json, or an empty string if it has none."""
    parts = model_config, model_config.get("text_config")
    has_head = any(part.get(key) for part in parts if isinstance(part, Mapping) for key in _MTP_LAYER_KEYS)
    return json.dumps({"method": "mtp", "num_speculative_tokens": _MTP_DEPTH}) if has_head else ""


def own_config(speculation: Any) -> Any:
    """Returns the SpeculativeConfig that the drafter would have without AgSpec, or None if there is no drafter."""
    options = getattr(speculation, "speculator_options", None) or {}
    fields = options.get(OWN_FIELDS)
    if not fields:
        return None
    own = copy.copy(speculation)
    vars(own).update(fields)
    return own


def depth_of(speculation: Any) -> int:
    own = own_config(speculation)
    return own.num_speculative_tokens if own else 0
