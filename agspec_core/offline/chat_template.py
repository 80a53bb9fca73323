"""Renders tool calls with a model's own chat template. A template is a stranger's code, so it runs in a sandbox."""

import contextlib
import functools
import json
import os
import re
from typing import Any, NoReturn

from agspec_core.offline.trajectory import ToolCall, ToolCallStyle
from agspec_proto.chat.turns import decoded, text_of

_REPLY = "AgSpecReply"
_VALUE = 'AgSpecValue "a"\nb'
_PROBE = ToolCall("probe", json.dumps({"text": _VALUE}))
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}, "required": ["text"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _SCHEMA}}]
_TRAINING_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class TemplateError(ValueError):
    pass


class ChatTemplate:
    """Calling a template returns the text that tool calls add to a reply, which is empty if it refuses them."""

    def __init__(self, source: str, name: str, *, takes_text: bool) -> None:
        self._source = _TRAINING_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        self._name = name
        self._takes_text = takes_text  # Most templates take a call's arguments as an object, not as JSON text.
        self._spelled: dict[tuple[ToolCall, ...], str] = {}
        self._head, _, self._tail = self._render(()).partition(_REPLY)
        self.probe = self._added((_PROBE,))  # A sample call's text shows whether the template escapes arguments.

    @classmethod
    def of(cls, source: str, name: str) -> "ChatTemplate | None":
        """Returns the template, or None if it does not render tool calls."""
        with contextlib.suppress(TemplateError):
            template = cls(source, name, takes_text=False)
            if "{'text': " not in template.probe:  # A template that expects JSON text prints an object's repr.
                return template if "AgSpecValue" in template.probe else None
        template = cls(source, name, takes_text=True)
        return template if "AgSpecValue" in template.probe else None

    @property
    def style(self) -> ToolCallStyle:
        return "xml" if _VALUE in self.probe else "json"

    def __str__(self) -> str:
        return f"the chat template of {self._name}"

    def __call__(self, calls: tuple[ToolCall, ...]) -> str:
        if calls not in self._spelled:
            try:
                self._spelled[calls] = self._added(calls)
            except TemplateError:  # Some templates allow only one call in a reply.
                each = [self((call,)) for call in calls] if len(calls) > 1 else []
                self._spelled[calls] = "".join(each) if all(each) else ""
        return self._spelled[calls]

    def _added(self, calls: tuple[ToolCall, ...]) -> str:
        """Returns the calls' text, which a template may put before the reply's text, after it, or in its place."""
        text = self._render(calls)
        start = len(os.path.commonprefix([self._head, text]))  # noqa: RUF071
        # `text_of` replaces any half of a surrogate pair, which no tokenizer takes.
        return text_of(text[start:].replace(_REPLY, "", 1).rstrip().removesuffix(self._tail.rstrip()))

    def _render(self, calls: tuple[ToolCall, ...]) -> str:
        reply: dict[str, Any] = {"role": "assistant", "content": _REPLY}
        for number, call in enumerate(calls):
            arguments = decoded(call.arguments)
            arguments = arguments if isinstance(arguments, dict) else {"input": call.arguments}
            function = {"name": call.name, "arguments": _to_json(arguments) if self._takes_text else arguments}
            # Mistral's templates want an id of nine characters.
            reply.setdefault("tool_calls", []).append({"id": f"{number:09}", "type": "function", "function": function})
        messages = [{"role": "user", "content": "Go on."}, reply]
        try:
            return str(_compiled(self._source).render(messages=messages, tools=_TOOLS, bos_token="", eos_token=""))
        except Exception as error:  # A template can raise anything.
            raise TemplateError(f"{type(error).__name__}: {error}") from error


@functools.cache
def _compiled(source: str) -> Any:
    """Returns the compiled template, with the filter and functions that transformers gives a template."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(source, {"raise_exception": _refuse, "strftime_now": lambda pattern: ""})


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Returns plain JSON. Jinja's own `tojson` would escape it for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
