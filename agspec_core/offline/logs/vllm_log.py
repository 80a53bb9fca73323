"""Reads vLLM's own log, which holds text with `--enable-log-requests --enable-log-outputs` at the level DEBUG."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any

_STRING = r"""('[^'\\\n]*(?:\\.[^'\\\n]*)*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*")"""
_PROMPT = re.compile(rf"(?:Received request|Request) (\S+?)(?: details)?: prompt: {_STRING}")
_OUTPUT = re.compile(rf"Generated response (\S+?)(?: \(streaming complete\))?: output: {_STRING}")
_SIGN = re.compile(r"^[^{\[\n].{0,200}\] (?:Received request|Generated response) \S", re.MULTILINE)
_TOOL_CALLS = re.compile(r"\[tool_calls: (.*)\]", re.DOTALL)
_NEXT_CALL = re.compile(r"(?<=\}\)), (?=[\w.-]+\(\{)")

ADVICE = "is vLLM's log, but lacks the text; it needs --enable-log-requests, --enable-log-outputs and the level DEBUG"


def is_log(text: str) -> bool:
    return ("] Received request " in text or "] Generated response " in text) and bool(_SIGN.search(text))


def exchanges(text: str) -> Iterator[tuple[int, Any]]:
    """Yields a line number and a request with its response. The chat template hides which text is a tool result."""
    prompts: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if output := _OUTPUT.search(line):
            if prompt := prompts.get(output[1]) or prompts.get(f"{output[1]}-0"):
                response = {"choices": [{"message": _message(_unquoted(output[2]))}]}
                yield number, {"request": {"prompt": _unquoted(prompt)}, "response": response, "is_rendered": True}
        elif request := _PROMPT.search(line):
            prompts[request[1]] = request[2]


def _unquoted(literal: str) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return str(ast.literal_eval(literal))
        except (SyntaxError, ValueError):
            return literal[1:-1]


def _message(output: str) -> dict[str, Any]:
    if not (calls := _TOOL_CALLS.fullmatch(output)):
        return {"content": output}
    parts = (call.removesuffix(")").partition("(") for call in _NEXT_CALL.split(calls[1]))
    return {"tool_calls": [{"name": name, "arguments": arguments} for name, _, arguments in parts]}
