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
    """An input is one message of a prompt."""

    text: str
    results: tuple[Result, ...] = ()
    """If the message is a tool's output, these are the parts of it that the sidecar would be sent to index."""
    tool_calls: tuple["ToolCall", ...] = field(default=(), compare=False)
    """If the message is an earlier reply, these are the tool calls that its `text` ends with."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """The arguments are JSON as a rule, but a model can write anything."""

    def spelled(self, style: ToolCallStyle) -> str:
        """Returns the call as a model writes it: in Hermes' format for `json`, and in Qwen3-Coder's for `xml`."""
        try:
            return self._spelled(style, json.loads(self.arguments))
        except (ValueError, RecursionError):
            return self._spelled(style, self.arguments)

    def _spelled(self, style: ToolCallStyle, arguments: object) -> str:
        if style == "json":
            body = json.dumps({"name": self.name, "arguments": arguments}, ensure_ascii=False)
        else:
            values = arguments if isinstance(arguments, dict) else {"input": arguments}
            parameters = ""
            for key, value in values.items():
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                parameters += f"<parameter={key}>\n{text}\n</parameter>\n"
            body = f"<function={self.name}>\n{parameters}</function>"
        # The arguments may have spelled half a surrogate pair, which no tokenizer takes.
        return f"\n<tool_call>\n{body}\n</tool_call>".encode(errors="replace").decode()


@dataclass(frozen=True)
class Call:
    """A call is one request to the model, with its reply. Its role names the agent that made it, such as `main`."""

    role: str
    inputs: tuple[Input, ...]
    output: str
    """The output includes the model's reasoning."""
    tool_calls: tuple[ToolCall, ...] = ()
    files: tuple[File, ...] = ()
    """The agent opened these files since the previous call."""
    fresh: bool = False
    """A fresh call's inputs are its whole prompt. Other calls' inputs follow the role's last prompt and output."""
    id: str = field(default="", compare=False)
    """A reply has one id in every log that repeats it. The id is empty if the log has no such name for the reply."""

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
    """Each part of the log that was not understood is listed by its kind."""
    is_style_stated: bool = False
    """This is true if the log itself says how its tool calls are spelled."""
    is_style_guessed: bool = False
    """This is true if nothing told how tool calls are spelled, so the style with less speed-up was assumed."""
    template: Callable[[tuple[ToolCall, ...]], str] | None = None
    """This renders tool calls by a chat template. `tool_call_style` is the fallback, and says if text is escaped."""

    def written(self, call: Call) -> str:
        """Returns all the text that the model decoded in a call."""
        return call.output + self._spelled(call.tool_calls)

    def respelled(self, style: ToolCallStyle, template: Callable[[tuple[ToolCall, ...]], str] | None) -> "Trajectory":
        """Returns the trajectory with its tool calls in another model's spelling, in the prompts too."""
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
        """Returns `diff` if any reply has a diff's header, since a log does not state how the model writes edits."""
        return "diff" if any(_DIFF_HEADER.search(self.written(call)) for call in self.calls) else "text"

    @property
    def tool_call_format(self) -> Literal["json", "raw"]:
        return "json" if self.tool_call_style == "json" and any(call.tool_calls for call in self.calls) else "raw"


@dataclass(frozen=True)
class TokenizedCall:
    call: Call
    thread: "array[int]"
    """Calls that append to one another share these tokens, since separate prompts would take quadratic memory."""
    prompt_len: int
    output: "array[int]"
    """The output ends with the end token."""

    @property
    def prompt(self) -> "array[int]":
        return self.thread[: self.prompt_len]


@dataclass(frozen=True)
class Episode:
    """An episode is a trajectory as tokens."""

    trajectory: Trajectory
    calls: tuple[TokenizedCall, ...]

    @property
    def token_count(self) -> int:
        return sum(len(call.output) for call in self.calls)


def tokenize(trajectory: Trajectory, tokenizer: Tokenizer) -> Episode:
    """Returns an episode whose prompts are their messages' tokens, end to end, with no chat template."""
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
