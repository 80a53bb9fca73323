"""A run is one attempt of an agent: a session that can also fetch files from the agent's sandbox."""

import base64
import contextlib
import posixpath
import re
import shlex
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from agspec_adapters.client.session import Session
from agspec_adapters.scaffolds import destination
from agspec_adapters.scaffolds.patches import guarded
from agspec_proto.chat.results import failing
from agspec_proto.files.text import decode

READ_TIMEOUT_S = 10
_MAX_FILE_BYTES = 1 << 20
_MAX_READS = 4  # One command causes at most this many files to be fetched.
_CUT_CHARS = 15_000  # Agent programs cut longer output, so the model saw only part of the file.
_PATH = re.compile(r"(?![-+]|[\d,$;p ]+$)[^*?<>$`]+")

Shell = Callable[[str], str]
"""A shell runs a command in the agent's sandbox, beside the agent's own commands, and returns the output."""


class Run(Session):
    _EXPECTS_SERVER = True  # No outage is reported until the first model call shows where the server is.

    def __init__(self, shell: Shell | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.shell = shell
        self._sent: dict[str, int] = {}  # Each path has the hash of the text that was last sent.
        self._reading = threading.Lock()

    def tag_for(self, model: str, arguments: Mapping[str, Any], role: str, **more: Any) -> dict[str, Any]:
        """Returns a LiteLLM call's arguments, with the session's id and `role` only if it goes to the user's server.

        `role` names the calling agent, such as `main`. `more` holds arguments that the agent program will add later.
        """
        with guarded("call not tagged"):
            added = {key: value for key, value in more.items() if value}
            servers = destination.servers_of(model, {**arguments, **added})
            foreign = [each.url for each in servers if not destination.is_own(each.url, self._settings)]
            if self._sender:
                self._sender.add_server(None if foreign else replace(servers[0], tls_ca=self._settings.tls_ca))
            if not foreign:
                return self.tag(arguments, role=role)
            if host := urlsplit(foreign[0]).hostname:
                self._failures.add(f"calls to {host} are not tagged", "if it is your server, name it in AGSPEC_SERVERS")
        return dict(arguments)

    def whole_file(self, path: str, text: str) -> None:
        """Sends a file's text if it has changed. CRLF becomes LF, since agent programs show files that way."""
        text = text.replace("\r\n", "\n")
        if self._sent.get(path) != hash(text):
            self._sent[path] = hash(text)
            self.edit_file(path, text)

    def use_diffs(self) -> None:
        """Notes that the model writes diffs from now on. Files that are sent again are also indexed in diff form."""
        if self._sender and self._sender.use_diffs():
            self._sent.clear()

    def command_ran(self, command: str, output: str, *, succeeded: bool, folder: str = "") -> None:
        self.tool_output(output, command=command if succeeded else failing(command))
        if not succeeded:
            return
        for path in partly_shown(command, was_cut=len(output) > _CUT_CHARS)[:_MAX_READS]:
            self.fetch(posixpath.join(folder, path))

    def fetch(self, path: str, shown_as: Callable[[str], str] = str) -> None:
        """Sends a whole file without holding up the agent. `shown_as` turns its text into what the model sees."""
        if self.shell:
            threading.Thread(target=self._fetch, args=(self.shell, path, shown_as), daemon=True).start()

    def _fetch(self, shell: Shell, path: str, shown_as: Callable[[str], str]) -> None:
        # The file is encoded, because mini-swe-agent takes output that starts with a marker as the agent's submission.
        quoted = shlex.quote(path)
        command = f"echo file: && [ -f {quoted} ] && head -c {_MAX_FILE_BYTES + 1} < {quoted} | base64; echo :end"
        with self._reading, guarded("file not read"):
            encoded = shell(command).rpartition("file:")[2].partition(":end")[0]
            data = base64.b64decode(encoded)
            if 0 < len(data) <= _MAX_FILE_BYTES:
                self.whole_file(path, shown_as(decode(data).text))


def partly_shown(command: str, *, was_cut: bool) -> list[str]:
    """Returns the files of which a shell command shows some lines, as `cd src && nl a.py | sed -n 1,9p` does."""
    if "\n" in command.strip() or len(command) > 1000:
        return []  # Such a command is a script, which may hold a whole document.
    lexer = shlex.shlex(re.sub(r"2>(&1|/dev/null)", "", command), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    pipelines: list[list[list[str]]] = [[[]]]
    with contextlib.suppress(ValueError):
        for word in lexer:
            if word in ("&&", ";", "||"):
                pipelines.append([[]])
            elif word == "|":
                pipelines[-1].append([])
            else:
                pipelines[-1][-1].append(word)
    folder = ""
    paths = []
    for first, *later in pipelines:
        selects = any(stage[:1] in (["head"], ["tail"]) or stage[:2] == ["sed", "-n"] for stage in [first, *later])
        if len(first) < 2 or {">", ">>", "<<"} & set(first) or not _PATH.fullmatch(first[-1]):
            continue
        if first[0] == "cd":
            folder = posixpath.join(folder, first[-1])
        elif first[0] in ("cat", "nl", "head", "tail", "sed") and (selects or was_cut):
            paths.append(posixpath.join(folder, first[-1]))
    return paths
