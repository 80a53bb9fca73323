"""A logged agent session, and the tokens that an engine would have seen of it."""

import json
import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from agspec_core.policies.roles import role_name
from agspec_core.text.tokenizer import Tokenizer
from agspec_core.text.views import File
from agspec_proto.chat.results import Result

ToolCallStyle = Literal["json", "xml"]

_DIFF_HEADER = re.compile(r"(\n|\\n)(@@ -\d|@@ \.\.\. @@|\*\*\* Update File: )")


@dataclass(frozen=True)
class Input:
    text: str
    results: tuple[Result, ...] = ()
    """What the sidecar would be sent of it, if it is a tool's output."""
    tool_calls: tuple["ToolCall", ...] = field(default=(), compare=False)
    """If it is an earlier reply, the calls that `text` ends with."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """JSON as a rule, but a model can write anything."""

    def spelled(self, style: ToolCallStyle) -> str:
        """As the model writes it: Hermes' format for `json`, and Qwen3-Coder's for `xml`."""
        try:
            return self._spelled(style, json.loads(self.arguments))
        except (ValueError, RecursionError):
            return self._spelled(style, self.arguments)

    def _spelled(self, style: ToolCallStyle, arguments: object) -> str:
        if style == "json":
            body = json.dumps({"name": self.name, "arguments": arguments}, ensure_ascii=False)
        else:
            parameters = "".join(
                f"<parameter={key}>\n{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
                "\n</parameter>\n"
                for key, value in (arguments if isinstance(arguments, dict) else {"input": arguments}).items()
            )
            body = f"<function={self.name}>\n{parameters}</function>"
        # The arguments may have spelled half a surrogate pair, which no tokenizer takes.
        return f"\n<tool_call>\n{body}\n</tool_call>".encode(errors="replace").decode()


@dataclass(frozen=True)
class Call:
    role: str
    inputs: tuple[Input, ...]
    output: str
    """Reasoning included."""
    tool_calls: tuple[ToolCall, ...] = ()
    files: tuple[File, ...] = ()
    """What an adapter opened since the previous call."""
    fresh: bool = False
    """Whether the inputs are the whole prompt, rather than added to the role's last prompt and output."""
    id: str = field(default="", compare=False)
    """The same wherever this reply was logged. Empty if the log has no such name for it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "role", role_name(self.role))

    @property
    def results(self) -> list[Result]:
        return [result for item in self.inputs for result in item.results]


@dataclass(frozen=True)
class Trajectory:
    id: str
    model: str
    tool_call_style: ToolCallStyle
    calls: tuple[Call, ...]
    unread: tuple[str, ...] = ()
    """The kind of each part of the log that was not understood."""
    is_style_stated: bool = False
    """Whether the log itself says how its tool calls are spelled."""
    is_style_guessed: bool = False
    """Whether nothing told how, so that they are spelled in the way that gives the lower gain."""
    template: Callable[[tuple[ToolCall, ...]], str] | None = None
    """Spells a reply's tool calls. `tool_call_style` then tells whether strings are escaped, and is the fallback."""

    def written(self, call: Call) -> str:
        """All that the model decoded in a call."""
        return call.output + self._spelled(call.tool_calls)

    def respelled(self, style: ToolCallStyle, template: Callable[[tuple[ToolCall, ...]], str] | None) -> "Trajectory":
        """As another model would have written it, in the prompts too."""
        new = replace(self, tool_call_style=style, template=template)

        def respell(item: Input) -> Input:
            text = item.text.removesuffix(self._spelled(item.tool_calls)) + new._spelled(item.tool_calls)
            return replace(item, text=text) if item.tool_calls else item

        return replace(new, calls=tuple(replace(call, inputs=tuple(map(respell, call.inputs))) for call in self.calls))

    def _spelled(self, calls: tuple[ToolCall, ...]) -> str:
        rendered = self.template(calls) if self.template and calls else ""
        return rendered or "".join(call.spelled(self.tool_call_style) for call in calls)

    @property
    def edit_format(self) -> Literal["text", "diff"]:
        """An adapter knows this from its scaffold. A log only shows it."""
        return "diff" if any(_DIFF_HEADER.search(self.written(call)) for call in self.calls) else "text"

    @property
    def tool_call_format(self) -> Literal["json", "raw"]:
        return "json" if self.tool_call_style == "json" and any(call.tool_calls for call in self.calls) else "raw"


@dataclass(frozen=True)
class TokenizedCall:
    call: Call
    thread: "array[int]"
    """Shared by the calls that append to one another, which would otherwise take quadratic memory."""
    prompt_len: int
    output: "array[int]"
    """Ends with the end token."""

    @property
    def prompt(self) -> "array[int]":
        return self.thread[: self.prompt_len]


@dataclass(frozen=True)
class Episode:
    """A trajectory as tokens."""

    trajectory: Trajectory
    calls: tuple[TokenizedCall, ...]

    @property
    def token_count(self) -> int:
        return sum(len(call.output) for call in self.calls)


def tokenize(trajectory: Trajectory, tokenizer: Tokenizer) -> Episode:
    """No chat template is applied: a prompt is its messages' tokens, end to end."""
    threads: dict[str, array[int]] = {}
    calls = []
    for call in trajectory.calls:
        if call.fresh or call.role not in threads:
            threads[call.role] = array("I")
        thread = threads[call.role]
        for item in call.inputs:
            thread += tokenizer.encode(item.text)
        output = tokenizer.encode(trajectory.written(call))
        output.append(tokenizer.end_token)
        calls.append(TokenizedCall(call, thread, len(thread), output))
        thread += output
    return Episode(trajectory, tuple(calls))
