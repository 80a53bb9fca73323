"""The adapter for SWE-agent 1.1. Run it under `agspec wrap`, or call `install` before building an agent.

No flag loads a hook, the batch runner builds its agents itself, and retries skip `on_run_start`. So
the adapter wraps the agent's own methods. Each attempt runs on one thread, with its reviewer after it.
"""

import asyncio
import copy
import functools
import shlex
from contextvars import ContextVar
from typing import Any

from sweagent.agent import agents, models, reviewer
from swerex.runtime.abstract import Command

from agspec_adapters.scaffolds import patches
from agspec_adapters.scaffolds.run import READ_TIMEOUT_S, Run

__all__ = ["install"]

_attempt: ContextVar[Run | None] = ContextVar("agspec_attempt", default=None)


@functools.cache
def install() -> None:
    """Gives every attempt in this process a `Run`, which sends what the agent reads to the sidecar."""
    patches.after(agents.DefaultAgent, "setup", _start)
    patches.after(agents.DefaultAgent, "handle_action", _observe)
    patches.before(models.LiteLLMModel, "_single_query", _tag)
    for agent in (agents.DefaultAgent, agents.RetryAgent):
        patches.at_end(agent, "run", _end)
    patches.as_role(reviewer.Reviewer, "review", "reviewer")
    patches.as_role(reviewer.Chooser, "choose", "reviewer")


def _start(_: None, agent: Any, *__: Any, **___: Any) -> None:
    def shell(command: str) -> str:
        # The command runs outside the agent's own shell session, which may be busy.
        running = agent._env.deployment.runtime.execute(Command(command=command, shell=True, timeout=READ_TIMEOUT_S))
        return str(asyncio.run(running).stdout)

    _end()
    _attempt.set(Run(shell))


def _end(*_: Any, **__: Any) -> None:
    if run := _attempt.get():
        run.close()
        _attempt.set(None)


def _tag(model: Any, *args: Any, **kwargs: Any) -> patches.Arguments | None:
    """Puts the session's secret id on a copy of the model, so that no saved configuration holds that id."""
    run = _attempt.get()
    if run is None:
        return None
    config = model.config
    tagged = copy.copy(model)
    role = patches.role.get() or "main"
    added = {"api_base": config.api_base, "api_key": config.choose_api_key(), "fallbacks": config.fallbacks}
    arguments = run.tag_for(config.name, config.completion_kwargs, role, **added)
    tagged.config = config.model_copy(update={"completion_kwargs": arguments})
    return patches.Arguments((tagged, *args), kwargs)


def _observe(step: Any, *_: Any, **__: Any) -> None:
    run = _attempt.get()
    if run is None or step.done:
        return
    state = step.state or {}
    run.command_ran(step.action, step.observation, succeeded=True, folder=state.get("working_dir", ""))
    if step.action.startswith("str_replace_editor "):
        lexer = shlex.shlex(step.action, posix=True)
        lexer.whitespace_split = True
        path = [lexer.get_token() for _ in range(3)][2]
        run.fetch(path or "", str.expandtabs)  # This editor expands tabs when it shows and matches text.
    elif state.get("open_file", "n/a") != "n/a" and "[File: " in step.observation:
        run.fetch(state["open_file"])
