"""Adapts the middleware that ties requests to agent sessions to vLLM, which loads it through `--middleware`."""

import copy
import functools
import os
from typing import Any

from agspec_adapters.client.session import EDIT_FORMATS, TOOL_CALL_FORMATS
from agspec_adapters.http.asgi import App, Message
from agspec_adapters.http.feeder import Formats
from agspec_adapters.http.middleware import Server, SessionMiddleware
from agspec_adapters.vllm import metrics
from agspec_adapters.vllm.failures import PluginFailures
from agspec_adapters.vllm.settings import plugin_settings
from agspec_proto.settings import Settings

__all__ = ["Middleware"]


class Middleware(SessionMiddleware):
    def __init__(self, app: App) -> None:
        settings = plugin_settings()  # A wrong setting stops the server at start-up.
        super().__init__(app, settings, functools.partial(_server, settings), PluginFailures())
        metrics.register()


def _server(settings: Settings, scope: Message) -> Server:
    state = getattr(scope.get("app"), "state", None)
    arguments = getattr(state, "args", None)
    client = getattr(state, "engine_client", None)
    parser = getattr(arguments, "tool_call_parser", None) or ""
    formats = Formats(parser, TOOL_CALL_FORMATS[settings.tool_call_format], EDIT_FORMATS[settings.edit_format])
    keys = getattr(arguments, "api_key", None) or [os.environ.get("VLLM_API_KEY")]
    encode = client and (lambda text: _own_tokenizer(client).encode(text, add_special_tokens=False))
    model = getattr(arguments, "model_tag", None) or getattr(arguments, "model", None) or ""
    return Server(formats, list(filter(None, keys)), encode, model)


@functools.cache
def _own_tokenizer(client: Any) -> Any:
    """Returns a copy, since a request that sets truncation fails while our threads are using vLLM's tokenizer."""
    return copy.deepcopy(client.get_tokenizer())
