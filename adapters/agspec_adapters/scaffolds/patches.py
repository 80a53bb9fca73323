"""Wraps methods of a scaffold (an agent program). Our hooks' errors are counted, and the scaffold's pass through."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from agspec_adapters.failures import Failures

Hook = Callable[..., Any]

failures = Failures(logging.getLogger("agspec"))
guarded = failures.guarded
role: ContextVar[str] = ContextVar("agspec_role", default="")
"""The role names the scaffold's helper, such as its history summariser, that is at work on this thread or task."""


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def before(owner: Any, name: str, hook: Hook) -> None:
    """Runs `hook` with each call's arguments, before the call. The hook may return `Arguments` to replace them."""

    def call(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        with guarded(f"hook before {name} failed"):
            args, kwargs = hook(*args, **kwargs) or (args, kwargs)
        return original(*args, **kwargs)

    _wrap(owner, name, call)


def after(owner: Any, name: str, hook: Hook) -> None:
    """Runs `hook` with each call's result, followed by its arguments. The hook may return another result."""

    def call(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with guarded(f"hook after {name} failed"):
            changed = hook(result, *args, **kwargs)
            if changed is not None:
                return changed
        return result

    _wrap(owner, name, call)


def at_end(owner: Any, name: str, hook: Hook) -> None:
    """Runs `hook` with each call's arguments once the call has returned or raised."""

    def call(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            with guarded(f"hook at the end of {name} failed"):
                hook(*args, **kwargs)

    _wrap(owner, name, call)


def as_role(owner: Any, name: str, name_of_role: str) -> None:
    """Sets `role` for the duration of each call, so that the model calls inside carry `name_of_role`."""

    @contextlib.contextmanager
    def acting() -> Iterator[None]:
        token = role.set(name_of_role)
        try:
            yield
        finally:
            role.reset(token)

    def call(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        async def wait() -> Any:
            with acting():
                return await original(*args, **kwargs)

        if inspect.iscoroutinefunction(original):
            return wait()
        with acting():
            return original(*args, **kwargs)

    _wrap(owner, name, call)


def _wrap(owner: Any, name: str, call: Hook) -> None:
    """A release of the scaffold that lacks the method loses only what this hook would give."""
    with guarded(f"the scaffold has no {name}"):
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return call(original, *args, **kwargs)

        setattr(owner, name, wrapper)
