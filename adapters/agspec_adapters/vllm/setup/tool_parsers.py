"""How models write a tool call's arguments, by the name of vLLM's `--tool-call-parser`. Imports no vLLM."""

import re
from typing import Literal

# Python-style calls escape their strings much as JSON does.
_JSON = re.compile(
    r".*(json|pythonic).*|hermes|mistral|openai|granite(4|-20b-fc)?|internlm|jamba|kimi_k2|longcat|xlam|deepseek_v31?|cohere.*"
)
_RAW = re.compile(
    r"qwen3_(coder|xml)|glm4\d|minimax_m2|seed_oss|deepseek_v32|deepseek_v4\d?|step3.*|granite_toolcall_parser"
)


def tool_call_format(parser: str) -> Literal["raw", "json"] | None:
    """None: not known, so both must be covered."""
    return "json" if _JSON.fullmatch(parser) else "raw" if _RAW.fullmatch(parser) else None
