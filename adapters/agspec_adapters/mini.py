"""The adapter for mini-swe-agent 2. Run it under `agspec wrap`, or pass `--model-class agspec_adapters.mini.Model`.

The batch runners ignore the agent class, but build one model for each task, so a model class can hold the session.
However, a model has no sandbox to read whole files from, and its session ends only when the model is dropped.
`install` hooks the agents' common base class, which has both a sandbox and an end.
"""

import functools
from typing import Any

from minisweagent.agents.default import DefaultAgent
from minisweagent.models.litellm_model import LitellmModel
from minisweagent.models.litellm_response_model import LitellmResponseModel
from minisweagent.models.litellm_textbased_model import LitellmTextbasedModel

from agspec_adapters.scaffolds import patches
from agspec_adapters.scaffolds.run import READ_TIMEOUT_S, Run

__all__ = ["Model", "ResponseModel", "TextbasedModel", "install"]

# These environments start a process for each command. In others, such as ConTree's, a command changes the state that
# the next command sees.
_THREAD_SAFE = {f"minisweagent.environments.{name}" for name in ("local", "docker", "singularity", "extra.bubblewrap")}


@functools.cache
def install() -> None:
    """Gives each run of every agent in this process a session, which is the sidecar's index of the run's text."""
    patches.before(DefaultAgent, "run", _start)
    patches.at_end(DefaultAgent, "run", _end)


class _Adapter(LitellmModel):
    def __init__(self, **config: Any) -> None:
        super().__init__(**config)
        self._agspec = Run()

    def query(self, messages: list[dict[str, Any]], **arguments: Any) -> Any:
        return super().query(messages, **_tag(self, **arguments).kwargs)

    def format_observation_messages(self, *args: Any, **kwargs: Any) -> Any:
        with patches.guarded("tool output not sent"):
            _observe(self, *args, **kwargs)
        return super().format_observation_messages(*args, **kwargs)


class Model(_Adapter):
    """Use this class in place of the default model class, `litellm`."""


class TextbasedModel(_Adapter, LitellmTextbasedModel):
    """Use this class in place of `litellm_textbased`."""


class ResponseModel(_Adapter, LitellmResponseModel):
    """Use this class in place of `litellm_response`."""


def _start(agent: Any, *_: Any, **__: Any) -> None:
    model = agent.model
    if not isinstance(model, LitellmModel):
        return
    if hasattr(model, "_agspec"):
        model._agspec.close()
    else:
        patches.before(model, "query", functools.partial(_tag, model))
        patches.before(model, "format_observation_messages", functools.partial(_observe, model))

    def shell(command: str) -> str:
        return str(agent.env.execute({"command": command}, timeout=READ_TIMEOUT_S)["output"])

    model._agspec = Run(shell if type(agent.env).execute.__module__ in _THREAD_SAFE else None)


def _end(agent: Any, *_: Any, **__: Any) -> None:
    if run := getattr(agent.model, "_agspec", None):
        run.close()


def _tag(model: Any, *args: Any, **arguments: Any) -> patches.Arguments:
    """Adds the session's id to the merged configured and call arguments, since a call's replace configured ones."""
    merged = model.config.model_kwargs | arguments
    return patches.Arguments(args, model._agspec.tag_for(model.config.model_name, merged, "main"))


def _observe(model: Any, message: dict[str, Any], outputs: list[dict[str, Any]], *_: Any, **__: Any) -> None:
    for action, result in zip(message.get("extra", {}).get("actions", []), outputs, strict=False):
        model._agspec.command_ran(action["command"], result["output"], succeeded=result.get("returncode") == 0)
