"""A recorded agent session, and the tokens that an engine would have seen of it."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from agspec_core.tokenizer import Tokenizer

ToolCallStyle = Literal["json", "xml"]


@dataclass(frozen=True)
class Input:
    text: str
    is_tool_output: bool = False


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """JSON as a rule, but a model can write anything."""

    def spelled(self, style: ToolCallStyle) -> str:
        """As the model writes it: Hermes' format for `json`, and Qwen3-Coder's for `xml`."""
        try:
            arguments = json.loads(self.arguments)
        except ValueError:
            arguments = self.arguments
        if style == "json":
            body = json.dumps({"name": self.name, "arguments": arguments}, ensure_ascii=False)
        else:
            parameters = "".join(
                f"<parameter={key}>\n{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
                "\n</parameter>\n"
                for key, value in (arguments if isinstance(arguments, dict) else {"input": arguments}).items()
            )
            body = f"<function={self.name}>\n{parameters}</function>"
        return f"\n<tool_call>\n{body}\n</tool_call>"


@dataclass(frozen=True)
class File:
    path: str
    text: str


@dataclass(frozen=True)
class Call:
    role: str
    inputs: tuple[Input, ...]
    output: str
    """Reasoning included."""
    tool_calls: tuple[ToolCall, ...] = ()
    files: tuple[File, ...] = ()
    """Opened since the previous call."""
    fresh: bool = False
    """Whether the inputs are the whole prompt, rather than added to the role's last prompt and output."""


@dataclass(frozen=True)
class Trajectory:
    id: str
    model: str
    tool_call_style: ToolCallStyle
    calls: tuple[Call, ...]

    @property
    def tool_call_format(self) -> Literal["json", "raw"]:
        return "json" if self.tool_call_style == "json" and any(call.tool_calls for call in self.calls) else "raw"


@dataclass(frozen=True)
class TokenizedCall:
    call: Call
    prompt: "array[int]"
    output: "array[int]"
    """Ends with the end token."""


def tokenize(trajectory: Trajectory, tokenizer: Tokenizer) -> Iterator[TokenizedCall]:
    """No chat template is applied: a prompt is its messages' tokens, end to end."""
    contexts: dict[str, array[int]] = {}
    for call in trajectory.calls:
        prompt = array("I", [] if call.fresh else contexts.get(call.role, []))
        for item in call.inputs:
            prompt += tokenizer.encode(item.text)
        spelled = (tool_call.spelled(trajectory.tool_call_style) for tool_call in call.tool_calls)
        output = tokenizer.encode(call.output + "".join(spelled))
        output.append(tokenizer.end_token)
        contexts[call.role] = prompt + output
        yield TokenizedCall(call, prompt, output)
