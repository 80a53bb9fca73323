"""The client that an agent uses. Its failures cost speed, and never stop the agent."""

import logging

# Exit hooks run in reverse order, so multiprocessing's hook is registered before our finalizer. Otherwise that hook
# would wait for ever for a child that a finalizer stops, such as vLLM's engine.
import multiprocessing.util  # noqa: F401
import os
import secrets
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from agspec_adapters.client.outbox import Event
from agspec_adapters.client.sender import Sender
from agspec_adapters.failures import Failures
from agspec_proto import tags
from agspec_proto.endpoints import Address
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import SettingError
from agspec_proto.v1 import sessions_pb2 as pb

EDIT_FORMATS = {"text": pb.EDIT_FORMAT_TEXT, "diff": pb.EDIT_FORMAT_DIFF}
TOOL_CALL_FORMATS: dict[str | None, pb.ToolCallFormat.ValueType] = {
    None: pb.TOOL_CALL_FORMAT_UNSPECIFIED,
    "raw": pb.TOOL_CALL_FORMAT_RAW,
    "json": pb.TOOL_CALL_FORMAT_JSON,
}


class Session:
    """One agent run. Tell it what the agent reads, and tag the agent's model calls with it.

    No method raises, and only `wait_indexed` blocks. With no sidecar, the run goes on at its usual
    speed, and what the agent has read is sent once there is one. A session is thread-safe.

    Args:
        socket: The sidecar's `--socket`. By default `$AGSPEC_SOCKET`, or the sidecar's own default.
        tcp: The sidecar's `--tcp` address, to use in place of a socket. By default `$AGSPEC_TCP`.
        url: The model's base URL, for when neither of those answers. By default `$AGSPEC_URL`.
        api_key: The key for `url`. By default `$AGSPEC_API_KEY`, or `$OPENAI_API_KEY` if
            `$OPENAI_BASE_URL` names the same server.
        edit_format: "diff" if the model writes diffs or patches.
        tool_call_format: "json" if the model writes tool-call arguments in JSON strings. Both formats only speed
            up the first lines that the model copies from a file, since the sidecar then learns any escaping.
        group: A secret of 16 to 256 characters. Sessions with the same one share all their text, as
            rollouts of one task may. By default `$AGSPEC_GROUP`, or none.
    """

    _EXPECTS_SERVER = False  # If true, an unreachable sidecar is not reported until the first model call.

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        tcp: str | None = None,
        url: str | None = None,
        api_key: str | None = None,
        edit_format: Literal["text", "diff"] = "text",
        tool_call_format: Literal["raw", "json"] | None = None,
        group: str | None = None,
    ) -> None:
        self._secret = secrets.token_hex(16)
        self._failures = Failures(logging.getLogger("agspec"))
        self._sender: Sender | None = None
        try:
            settings = Settings()
        except SettingError as error:
            self._failures.add("settings file ignored", error)
            settings = Settings(use_file=False)
        self._settings = settings
        self._group = str(group or settings.group).encode(errors="replace").decode()
        if self._group and not tags.is_secret(self._group):
            self._failures.add("group ignored", "it is a secret, and must have 16 to 256 characters")
            self._group = ""
        opening = pb.OpenSessionRequest(secret=self._secret, group=self._group)
        try:
            opening.edit_format = EDIT_FORMATS[edit_format]
            opening.tool_call_format = TOOL_CALL_FORMATS[tool_call_format]
        except (KeyError, TypeError):
            self._failures.add("unknown format", "edit_format is text or diff; tool_call_format is raw or json")
        addresses: list[Address] = []
        with self._failures.guarded("address ignored"):
            addresses.append(Path(socket) if socket and not tcp else settings.client_address(tcp))
        with self._failures.guarded("URL ignored"):
            addresses += filter(None, [settings.model_server(url, api_key)])
        with self._failures.guarded("client not started"):
            sender = Sender(addresses, opening, self._failures, expects_server=self._EXPECTS_SERVER)
            sender.start()
            self._sender = sender
            weakref.finalize(self, sender.close)  # Some scaffolds have no end hook.

    @property
    def id(self) -> str:
        """Returns the session's name in the sidecar's logs, which is safe to show."""
        return tags.session_id(self._secret)

    @property
    def secret(self) -> str:
        """Returns the session's secret. Whoever knows the secret can draft from the session's text."""
        return self._secret

    @property
    def failures(self) -> dict[str, int]:
        """Returns the number of failures for each reason. The first of each is logged to the logger `agspec`."""
        return dict(self._failures.counts)

    def open_file(self, path: str | os.PathLike[str], text: str) -> None:
        """Reports that the agent opened `path`. `text` is all or part of the file, without line numbers."""
        self._put("file_opened", path, text)

    def edit_file(self, path: str | os.PathLike[str], text: str) -> None:
        """Reports an edit. `text` is the whole of `path` after the edit."""
        self._put("file_edited", path, text)

    def delete_file(self, path: str | os.PathLike[str]) -> None:
        """Reports a deletion. Nothing more is drafted from `path`."""
        self._put("file_deleted", path, "")

    def tool_output(self, text: str, *, command: str = "") -> None:
        """Reports a tool's output. Pass `command` if it succeeded: output of `cat` and the like counts as a file."""
        self._put("tool_output", command, text)

    def tag(self, arguments: Mapping[str, Any] | None = None, *, role: str = "main") -> dict[str, Any]:
        """Returns keyword arguments for an OpenAI or LiteLLM call: a copy of `arguments` that names this session.

        `role` says which agent calls. Your own `extra_body` and `extra_headers` are kept, including an `X-Session-ID`.
        """
        tagged = dict(arguments or {})
        with self._failures.guarded("call not tagged"):
            body = dict(tagged.get("extra_body") or {})
            ours = tags.Tags(self._secret, str(role), self._group).as_arguments()
            body["vllm_xargs"] = {**(body.get("vllm_xargs") or {}), **ours}
            headers = dict(tagged.get("extra_headers") or {})
            if not any(name.lower() == "x-session-id" for name in headers):
                headers["X-Session-ID"] = tags.session_id(self._group or self._secret)  # A group needs one replica.
            tagged.update(extra_body=body, extra_headers=headers)
        return tagged

    def wait_indexed(self, timeout_s: float = 5.0) -> bool:
        """Returns True once everything sent so far can be drafted from, or False after `timeout_s`.

        This method is for tests. Agents need not wait.
        """
        try:
            return self._sender is not None and self._sender.wait_indexed(timeout_s)
        except Exception as error:
            self._failures.add("not indexed in time", error)
            return False

    def close(self) -> None:
        """Frees the session at the sidecar, in the background. The process's exit closes the session too."""
        if self._sender:
            self._sender.close()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _put(self, kind: Any, origin: object, text: object) -> None:
        if not isinstance(text, str):
            self._failures.add("event not sent", f"its text is {type(text).__name__}, not str")
        elif self._sender:
            self._sender.put(Event(kind, str(origin), text))
