"""Finds out how a model spells its tool calls. Logs hold the calls as JSON, whatever the model wrote."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from agspec_core.offline import model_files
from agspec_core.offline.chat_template import ChatTemplate, TemplateError
from agspec_core.offline.trajectory import ToolCallStyle, Trajectory

# These model families write string arguments raw, unescaped. The pattern matches a model's name or its `model_type`.
_RAW = re.compile(
    r"qwen.?3.?coder|(qwen.?3.?|glm.?(4.?)?)[5-9](?![\d.]*b)|glm4.moe|glm.moe|minimax.?m[2-9]|seed.?oss"
    r"|deepseek.?v(3.?2(?!\d)|[4-9])|(?<![a-z])step-?3(?!\d)|nemotron.?3(?!.\db)|gemma.?[4-9](?![\d.]*b)|kimi.?k[3-9]",
    re.IGNORECASE,
)
# These families write a call's strings as JSON. A name that `_RAW` also matches counts as raw.
_JSON = re.compile(
    r"hermes|(mi[sx]|dev|code|magi)stral|mistral|qwen.?[23]|qwq|llama.?[34]|gpt.?oss|kimi.?k2|deepseek.?(v3|r1)|granite.?[34]",
    re.IGNORECASE,
)


def style_by_name(model: str) -> ToolCallStyle:
    """Returns `xml` for every raw family. Their tags differ, but only the escaping decides what can be copied."""
    return "xml" if _RAW.search(model) else "json"


class Speller:
    """The user's `model` and `tokenizer` may be looked up on the hub. A model that a log names never is."""

    def __init__(self, model: str | None, tokenizer: str | None, warn: Callable[[str], None]) -> None:
        self._given = [name for name in (model, tokenizer) if name]
        self._has_model = bool(model)
        self._warn = warn
        self._template = functools.cache(self._load)

    def respell(self, trajectory: Trajectory) -> Trajectory:
        """Returns the trajectory in the spelling of the first model whose chat template or name tells one."""
        if trajectory.is_style_stated or not any(call.tool_calls for call in trajectory.calls):
            return trajectory
        names = self._given if self._has_model else [*self._given, trajectory.model]
        for name in names:
            if template := self._template(name):
                return trajectory.respelled(template.style, template)
            path = Path(name)
            named = path.parent.name if path.suffix == ".json" else path.name
            family = f"{named} {model_files.model_type(name)}"
            if _RAW.search(family) or _JSON.search(family):
                return trajectory.respelled(style_by_name(family), None)
        # Escaped strings defeat vLLM's own drafters, so a wrong guess of JSON could double AgSpec's estimated gain.
        return replace(trajectory.respelled("xml", None), is_style_guessed=True)

    def _load(self, name: str) -> ChatTemplate | None:
        try:
            source = model_files.chat_template(name, download=name in self._given)
            return ChatTemplate.of(source, name) if source else None
        except TemplateError as error:
            self._warn(f"the chat template of {name} is not used: {error}")
            return None


def description(trajectories: Sequence[Trajectory]) -> list[str]:
    """Returns a phrase for each way in which the trajectories' tool calls are spelled."""
    names = {"json": "JSON strings, in Hermes' format", "xml": "raw strings, in Qwen3-Coder's format"}
    with_calls = (each for each in trajectories if any(call.tool_calls for call in each.calls))
    guess = "raw strings, which gives the lower gain, as this model's way is not known; pass --model to name yours"
    return sorted(
        {guess if each.is_style_guessed else str(each.template or names[each.tool_call_style]) for each in with_calls}
    )
