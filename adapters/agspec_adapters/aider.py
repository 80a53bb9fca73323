"""The adapter for aider 0.86. Run aider under `agspec wrap`, or call `install` before building a coder.

aider has no hooks, so the adapter wraps its methods. The whole process is one session, since coders come and go.
"""

import copy
import functools
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from aider import commands, history, io, linter, models, repo
from aider.coders import architect_coder, base_coder

from agspec_adapters.scaffolds import patches
from agspec_adapters.scaffolds.run import Run

__all__ = ["install"]

_DIFF_FORMATS = ("udiff", "udiff-simple", "patch")
_coder_role: ContextVar[str] = ContextVar("agspec_coder_role", default="main")


@functools.cache
def install() -> None:
    """Gives this process a session, from its first model call."""
    patches.before(base_coder.Coder, "send", _send_files)
    patches.before(models.Model, "send_completion", _tag)
    # An `after` hook gets the call's result and then its arguments. `as_role` names the agent that calls the model.
    patches.after(io.InputOutput, "write_text", _file_written)
    patches.after(linter.Linter, "lint", _linted)
    for module in (commands, base_coder):
        patches.after(module, "run_cmd", _command_ran)
    patches.as_role(architect_coder.ArchitectCoder, "reply_completed", "editor")
    patches.as_role(history.ChatSummary, "summarize_all", "condenser")
    patches.as_role(repo.GitRepo, "get_commit_message", "commit")


@functools.cache
def _run() -> Run:
    return Run(tool_call_format="raw")


def _send_files(coder: Any, *_: Any, **__: Any) -> None:
    _coder_role.set("architect" if coder.edit_format == "architect" else "main")
    if coder.edit_format in _DIFF_FORMATS:
        _run().use_diffs()
    for path in sorted({*coder.abs_fnames, *coder.abs_read_only_fnames}):
        if io.is_image_file(path):
            continue
        if text := coder.io.read_text(path, silent=True):
            _run().whole_file(path, text)


def _tag(model: Any, *args: Any, **kwargs: Any) -> patches.Arguments:
    """Puts the session and role on a copy of the model, since summaries use the original from another thread."""
    tagged = copy.copy(model)
    arguments = model.extra_params or {}
    role = patches.role.get() or _coder_role.get()
    tagged.extra_params = _run().tag_for(model.name, arguments, role)
    return patches.Arguments((tagged, *args), kwargs)


def _file_written(_: None, output: Any, filename: Any, content: str, *__: Any, **___: Any) -> None:
    if not output.dry_run and Path(filename).name != ".gitignore":
        _run().whole_file(str(filename), content)


def _linted(errors: str | None, *_: Any, **__: Any) -> None:
    if errors:
        _run().tool_output(errors)


def _command_ran(result: tuple[int, str], command: str, *_: Any, **__: Any) -> None:
    exit_status = result[0]
    output = result[1] or ""
    _run().command_ran(command, output, succeeded=exit_status == 0)
