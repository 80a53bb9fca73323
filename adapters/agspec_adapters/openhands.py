"""The adapter for the OpenHands SDK 1.58.

Run your program under `agspec wrap`, or call `install` before building a conversation.

Tags name a model call's session and role. Locally, each call is tagged by its conversation id. With a remote
workspace the calls come from the sandbox, so the tags travel there in the agent's own settings.
"""

import functools
import subprocess
import uuid
import weakref
from typing import Any

from openhands.sdk.context.condenser import LLMSummarizingCondenser
from openhands.sdk.conversation.impl.local_conversation import LocalConversation
from openhands.sdk.conversation.impl.remote_conversation import RemoteConversation
from openhands.sdk.llm import llm as llm_module

from agspec_adapters.scaffolds import patches
from agspec_adapters.scaffolds.run import READ_TIMEOUT_S, Run
from agspec_proto.tags import CONVERSATION_KEY

__all__ = ["install"]


class _Listener:
    """A conversation keeps its listener alive as a callback, and the listener keeps the session alive."""

    def __init__(self, run: Run, role: str, folder: str) -> None:
        self.run = run
        self.role = role
        self._folder = folder

    def __call__(self, event: Any) -> None:
        with patches.guarded("event not sent"):
            observation = getattr(event, "observation", None)
            if observation is not None:
                self._observe(event.tool_name, observation)

    def _observe(self, tool: str, observation: Any) -> None:
        if tool == "terminal":
            folder = observation.metadata.working_dir or self._folder
            succeeded = observation.exit_code == 0
            self.run.command_ran(observation.command or "", observation.text, succeeded=succeeded, folder=folder)
            return
        self.run.tool_output(observation.text)
        if tool == "file_editor" and observation.path and not observation.is_error:
            if observation.new_content is None:
                self.run.fetch(observation.path)
            else:
                self.run.whole_file(observation.path, observation.new_content)


# Each listener is kept under its conversation's id.
_listeners: weakref.WeakValueDictionary[str, _Listener] = weakref.WeakValueDictionary()


@functools.cache
def install() -> None:
    """Gives every conversation in this process a session, which its sub-agents share."""
    patches.before(LocalConversation, "__init__", _start_local)
    patches.before(RemoteConversation, "__init__", _start_remote)
    for conversation in (LocalConversation, RemoteConversation):
        patches.at_end(conversation, "close", _end)
    for name in ("select_chat_options", "select_responses_options"):
        patches.after(llm_module, name, _tag)
    for name in ("get_condensation", "aget_condensation"):
        patches.as_role(LLMSummarizingCondenser, name, "condenser")
    patches.as_role(LocalConversation, "generate_title", "title")
    patches.as_role(LocalConversation, "fork", "fork")  # A fork is a new attempt, not a sub-agent.


def _start_local(conversation: Any, *args: Any, **options: Any) -> patches.Arguments:
    options |= dict(zip(("agent", "workspace"), args, strict=False))
    folder = str(getattr(options["workspace"], "working_dir", options["workspace"]))

    def shell(command: str) -> str:
        return subprocess.run(command, shell=True, capture_output=True, text=True, timeout=READ_TIMEOUT_S).stdout

    parent = _listeners.get(getattr(options.get("_parent_llm_call_context"), "session_id", ""))
    if parent and patches.role.get() != "fork":
        listener = _Listener(parent.run, "sub-agent", folder)
    else:
        listener = _Listener(Run(shell), "main", folder)
    return _listen(conversation, listener, args, options)


def _start_remote(conversation: Any, *args: Any, **options: Any) -> patches.Arguments:
    options |= dict(zip(("agent", "workspace"), args, strict=False))
    agent = options["agent"]
    workspace = options["workspace"]
    run = Run(lambda command: workspace.execute_command(command, timeout=READ_TIMEOUT_S).stdout)
    args, options = _listen(conversation, _Listener(run, "main", workspace.working_dir), args, options)

    def tagged(llm: Any, role: str) -> Any:
        ours = {"extra_body": llm.litellm_extra_body, "extra_headers": llm.extra_headers}
        ours = run.tag_for(llm.model, ours, role, base_url=llm.base_url, api_key=llm.api_key)
        # Sub-agents inherit these tags, so the server tells them apart by this id. Other providers get no tags at all.
        if "vllm_xargs" in ours["extra_body"]:
            ours["extra_body"]["vllm_xargs"][CONVERSATION_KEY] = str(options["conversation_id"])
        return llm.model_copy(update={"litellm_extra_body": ours["extra_body"], "extra_headers": ours["extra_headers"]})

    changes = {"llm": tagged(agent.llm, "main")}
    if isinstance(agent.condenser, LLMSummarizingCondenser):
        llm = tagged(agent.condenser.llm, "condenser")
        if llm.usage_id == agent.llm.usage_id:  # The server would keep only one of the two LLMs.
            llm = llm.model_copy(update={"usage_id": f"{llm.usage_id}-condenser"})
        changes["condenser"] = agent.condenser.model_copy(update={"llm": llm})
    return patches.Arguments(args, options | {"agent": agent.model_copy(update=changes)})


def _listen(conversation: Any, listener: _Listener, args: Any, options: dict[str, Any]) -> patches.Arguments:
    if len(args) > 2:
        raise TypeError("only the agent and the workspace may be positional")
    conversation._agspec = listener
    options["conversation_id"] = options.get("conversation_id") or uuid.uuid4()
    _listeners[str(options["conversation_id"])] = listener
    callbacks = [*(options.get("callbacks") or ()), listener]
    return patches.Arguments((conversation,), options | {"callbacks": callbacks})


def _end(conversation: Any) -> None:
    listener = getattr(conversation, "_agspec", None)
    if listener and listener.role == "main":
        listener.run.close()


def _tag(options: dict[str, Any], llm: Any, *_: Any, **__: Any) -> dict[str, Any] | None:
    """Returns a model call's options with tags, or None to leave the call of an unknown conversation as it is."""
    listener = _listeners.get((options.get("extra_headers") or {}).get("x-litellm-session-id", ""))
    if listener is None:
        return None
    role = patches.role.get() or listener.role
    return listener.run.tag_for(llm.model, options, role, base_url=llm.base_url, api_key=llm.api_key)
