"""Describes vLLM's tokenizer to the sidecar, which may see neither the hub nor the engine's disk."""

from typing import Any

from agspec_adapters.vllm.releases import UnsupportedSetupError
from agspec_proto import lane
from agspec_proto.v1.engine_pb2 import RegisterEngineRequest

# Tokenizers differ most on indentation, digits, escapes and scripts.
_PROBE = 'def größe(x_1):\n\tif x_1 >= 12345:  # 数 🙂\r\n        return {"a": "b\\n"}\n-    pass\n\n'


def registration(model: str, tokenizer: Any) -> RegisterEngineRequest:
    """`tokenizer` is the object that vLLM loaded, or None under `skip_tokenizer_init`."""
    request = RegisterEngineRequest(lane_version=lane.VERSION, model=model)
    if tokenizer is None:
        return request
    if getattr(tokenizer, "is_tekken", False):
        request.tekken_json = tokenizer.tokenizer.file_path.read_bytes()
    elif hasattr(getattr(tokenizer, "backend_tokenizer", None), "to_str"):
        request.hugging_face_json = tokenizer.backend_tokenizer.to_str().encode()
    else:
        raise UnsupportedSetupError(
            f"AgSpec needs a Hugging Face fast tokenizer or Tekken, and vLLM loaded {type(tokenizer).__name__}; "
            "try --tokenizer-mode hf"
        )
    request.probe_text = _PROBE
    request.probe_tokens.extend(tokenizer.encode(_PROBE, add_special_tokens=False))
    return request
