"""Works out, without vLLM, the width (the longest draft, in tokens) that a model would get on a GPU with vLLM 0.36."""

import re
from collections.abc import Iterable
from pathlib import Path

from agspec_adapters.vllm.setup import recurrent
from agspec_adapters.vllm.setup.width import MAX_WIDTH, MIN_WIDTH, Width
from agspec_core.offline.model_files import model_type

# Each pattern is searched for in the configuration's `model_type`, or else in the model's name.
_HYBRIDS = {
    r"qwen.?3.?(next|[5-9](?![\d.]*b))": (recurrent.SINGLE_STATE_WIDTH, "has GDN layers"),
    r"nemotron.?(h\b|3|nano.*v2)": (recurrent.FUSED_WIDTH, "has Mamba 2 layers, which ReplaySSM verifies"),
    r"kimi.?k3": (recurrent.KIMI_FAST_WIDTH, "has KDA layers, which ReplaySSM verifies"),
    r"kimi.?linear|glm.?5.?next|granite.?(4.0.h|moehybrid)|falcon.?h1|[jb]amba|lfm2": (
        MIN_WIDTH,
        "keeps a recurrent state for each drafted token",
    ),
}


def usual(models: Iterable[str]) -> Width:
    """Returns the narrowest width that any of the models would get."""
    widths = [Width(MAX_WIDTH, "the default")]
    for model in sorted(set(filter(None, models))):
        family = model_type(model) or Path(model).name
        widths += [
            Width(tokens, f"{model} {reason}")
            for pattern, (tokens, reason) in _HYBRIDS.items()
            if re.search(pattern, family, re.IGNORECASE)
        ]
    return min(widths, key=lambda width: width.tokens)
