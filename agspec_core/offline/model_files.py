"""Reads a model's configuration and chat template, from its folder or from the hub's cache."""

import contextlib
import json
from pathlib import Path
from typing import Any

from agspec_core.text import hub
from agspec_proto.chat.turns import list_at, string_at

_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def model_type(model: str) -> str:
    """Returns the configuration's `model_type`, which is empty unless config.json is on this machine."""
    return string_at(_json(_read(model, "config.json")), "model_type")


def configuration(model: str) -> dict[str, Any]:
    """Returns the model's config.json, downloaded if need be, or an empty dict if there is none."""
    if model.count("/") == 1 and _folder(model) is None and not hub.cached(model, "config.json"):
        hub.download(model, ["config.json"])
    found = _json(_read(model, "config.json"))
    return found if isinstance(found, dict) else {}


def chat_template(model: str, *, download: bool) -> str:
    """Returns the template's source, which is empty if the model has none or the hub cannot be reached."""
    if download and model.count("/") == 1 and _folder(model) is None:
        hub.download(model, _TEMPLATE_FILES)
    plain, *configs = (_read(model, name) for name in _TEMPLATE_FILES)
    return plain or next(filter(None, (_template_in(_json(config)) for config in configs)), "")


def _template_in(config: Any) -> str:
    named = {string_at(each, "name"): string_at(each, "template") for each in list_at(config, "chat_template")}
    return string_at(config, "chat_template") or named.get("tool_use") or named.get("default", "")


def _folder(model: str) -> Path | None:
    """Returns the model's local folder, or None. A tokenizer's file stands for the folder that holds it."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        path = Path(model).expanduser()
        if model and path.exists():
            return path if path.is_dir() else path.parent
    return None


def _read(model: str, name: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        folder = _folder(model)
        path = folder / name if folder else hub.cached(model, name)
        if path:
            return path.read_text("utf-8-sig")
    return ""


def _json(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None
