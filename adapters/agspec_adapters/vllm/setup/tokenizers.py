"""Turns vLLM's tokenizer into a definition that the sidecar can load. `tokenizer` is None if vLLM has none."""

from typing import Any

from agspec_adapters.vllm.settings import UnsupportedSetupError
from agspec_proto.v1.engine_pb2 import RegisterEngineRequest

# The sidecar must encode this text as vLLM does. Tokenizers differ most on indentation, digits, escapes and scripts.
_PROBE = 'def größe(x_1):\n\tif x_1 >= 12345:  # 数 🙂\r\n        return {"a": "b\\n"}\n-    pass\n\n'


def check(tokenizer: Any) -> None:
    if tokenizer is not None and not (_is_tekken(tokenizer) or _is_fast(tokenizer) or _tiktoken_of(tokenizer)):
        raise UnsupportedSetupError(
            "AgSpec needs a Hugging Face fast tokenizer, Tekken or one built on tiktoken, and vLLM loaded "
            f"{type(tokenizer).__name__}; try --tokenizer-mode hf"
        )


def describe(tokenizer: Any, request: RegisterEngineRequest) -> None:
    check(tokenizer)
    if tokenizer is None:
        return
    if _is_tekken(tokenizer):
        request.tekken_json = tokenizer.tokenizer.file_path.read_bytes()
    else:
        fast = tokenizer.backend_tokenizer if _is_fast(tokenizer) else _convert(_tiktoken_of(tokenizer))
        request.hugging_face_json = fast.to_str().encode()
    request.probe_text = _PROBE
    request.probe_tokens.extend(tokenizer.encode(_PROBE, add_special_tokens=False))


def _is_tekken(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "is_tekken", False))


def _is_fast(tokenizer: Any) -> bool:
    return hasattr(getattr(tokenizer, "backend_tokenizer", None), "to_str")


def _tiktoken_of(tokenizer: Any) -> Any:
    """Returns the tiktoken encoding, if any. Each model's own code names that attribute, such as Kimi's `model`."""
    import tiktoken

    return next((each for each in vars(tokenizer).values() if isinstance(each, tiktoken.Encoding)), None)


def _convert(encoding: Any) -> Any:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    specials = sorted(encoding._special_tokens, key=encoding._special_tokens.get)
    converter: Any = TikTokenConverter(pattern=encoding._pat_str, extra_special_tokens=specials)
    converter.load_tiktoken_bpe = lambda path: encoding._mergeable_ranks  # The ranks are in memory already.
    return converter.converted()
