"""mini-swe-agent 2: pass `--model-class agspec_adapters.mini.Model`.

The session lives in the model, because the batch runners ignore the agent class but build one model
for each task. It closes when the model is dropped or the process exits.
"""

import logging
from typing import Any

from minisweagent.models.litellm_model import LitellmModel
from minisweagent.models.litellm_response_model import LitellmResponseModel
from minisweagent.models.litellm_textbased_model import LitellmTextbasedModel

from agspec_adapters.client import Session
from agspec_adapters.failures import Failures

__all__ = ["Model", "ResponseModel", "TextbasedModel"]


class _Adapter(LitellmModel):
    def __init__(self, **config: Any) -> None:
        super().__init__(**config)
        self._agspec = Session()
        self._agspec_failures = Failures(logging.getLogger("agspec"))

    def query(self, messages: list[dict[str, Any]], **arguments: Any) -> Any:
        # A call's arguments replace the configured ones of the same name, so tag the merged set.
        return super().query(messages, **self._agspec.tag(self.config.model_kwargs | arguments))

    def format_observation_messages(
        self, message: dict[str, Any], outputs: list[dict[str, Any]], *args: Any, **kwargs: Any
    ) -> Any:
        try:
            for action, result in zip(message.get("extra", {}).get("actions", []), outputs, strict=False):
                command = action["command"] if result.get("returncode") == 0 else ""
                self._agspec.tool_output(result["output"], command=command)
        except Exception as error:
            self._agspec_failures.add("tool output not sent", error)
        return super().format_observation_messages(message, outputs, *args, **kwargs)


class Model(_Adapter):
    """In place of the default model class, `litellm`."""


class TextbasedModel(_Adapter, LitellmTextbasedModel):
    """In place of `litellm_textbased`."""


class ResponseModel(_Adapter, LitellmResponseModel):
    """In place of `litellm_response`."""
