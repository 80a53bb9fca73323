"""Declares every setting once. The flags, the variables, the file's keys and docs/settings.md all come from here."""

import os
from pathlib import Path

from agspec_proto import endpoints
from agspec_proto.files.text import read_text
from agspec_proto.settings.machine import available_memory
from agspec_proto.settings.sources import Reader, Setting, Sources
from agspec_proto.settings.values import (
    ADDRESS,
    COST,
    PATH,
    PATHS,
    SIZE,
    SWITCH,
    TEXT,
    URL,
    choice,
    number,
    whole_number,
)

MAX_CAP = 128  # The setting `cap` allows drafts of at most this many tokens.
STEPS_DOWN = ("graphs", "width", "retrieval")  # The setting `step-down` names what an engine gives up.
URL_AND_KEY_VARIABLES = (
    ("HOSTED_VLLM_API_BASE", "HOSTED_VLLM_API_KEY"),
    ("OPENAI_BASE_URL", "OPENAI_API_KEY"),
    ("OPENAI_API_BASE", "OPENAI_API_KEY"),
    ("ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN"),
    ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
)

SIDECAR, PLUGIN, CLIENT = Reader.SIDECAR, Reader.PLUGIN, Reader.CLIENT
ALL = SIDECAR | PLUGIN | CLIENT


class Settings(Sources):
    """A Setting takes its type, default, the programs that read it, its help text, and the default to show."""

    config = Setting(PATH, None, ALL, "A TOML file of settings.", is_key=False)

    socket = Setting(
        PATH,
        endpoints.default_folder() / "sidecar.sock",
        ALL,
        "The sidecar's socket for adapters.",
        shown_default="/tmp/agspec-UID/sidecar.sock",
    )
    engine_socket = Setting(
        PATH,
        None,
        SIDECAR | PLUGIN,
        "Its socket for the engine. Each step's drafts use a second socket, at this path plus `.lane`.",
        shown_default="NAME.engine.sock, beside the socket",
    )
    tcp = Setting(ADDRESS, None, SIDECAR | CLIENT, "Serves adapters too. Clients use it in place of the socket.")
    tls_cert = Setting(PATH, None, SIDECAR, "The certificate for `tcp`, in PEM. Needed beyond loopback.")
    tls_key = Setting(PATH, None, SIDECAR, "The key of that certificate, in PEM.")
    tls_ca = Setting(
        PATH, None, CLIENT, "Who signed the certificates of `tcp` and `url`, in PEM.", "the system's authorities"
    )
    token_file = Setting(PATH, None, SIDECAR | CLIENT, "Holds the token that `tcp` demands. Needed beyond loopback.")
    token = Setting(
        TEXT, "", CLIENT, "That token itself, if there is no `token-file`. Only as a variable.", is_key=False
    )
    url = Setting(
        URL,
        "",
        CLIENT,
        "The model server's base URL. If gRPC is out of reach, the client posts opened files to it.",
        "the agent's",
    )
    api_key = Setting(
        TEXT, "", CLIENT, "The key for `url`. Only as a variable.", "the agent's, for that URL", is_key=False
    )
    metrics = Setting(ADDRESS, None, SIDECAR, "Serves Prometheus metrics.")
    group = Setting(TEXT, "", CLIENT, "A random secret. Sessions with the same one share their text.")
    servers = Setting(
        TEXT,
        "",
        CLIENT,
        "Your model servers' public host names, between commas. No other public host gets a session's secret.",
    )
    one_team = Setting(
        SWITCH,
        False,
        SIDECAR | PLUGIN,
        "All callers may read each other's text, so a session's id or a group's name need not be random.",
    )

    watch = Setting(PATHS, (), SIDECAR, "A folder in which opened files are followed. May be repeated.")
    tokenizer = Setting(TEXT, None, SIDECAR, "A hub model, a folder, a file, or `tekken`.", "the engine's")
    corpus = Setting(PATH, None, SIDECAR, "A global corpus, from `agspec corpus build`.")
    share = Setting(
        SWITCH, False, SIDECAR, "Every session drafts from all sessions' finished replies. For one team's server."
    )
    share_memory = Setting(SIZE, None, SIDECAR, "For those replies.", "256MiB, or an eighth of `max-memory` if less")
    share_file = Setting(PATH, None, SIDECAR, "With `share`: keeps the replies and the learned weights over a restart.")
    policy = Setting(
        choice("adaptive", "paper"), None, SIDECAR, "How to draft.", "adaptive; paper with `index` or `profile`"
    )
    cost = Setting(
        COST,
        None,
        SIDECAR,
        "What verifying one token costs, as a fraction of a step. `light` is 0.01, and `loaded` 0.1.",
        shown_default="fitted to the engine; for `paper`, its profile's or loaded",
    )
    cap = Setting(
        whole_number(1, MAX_CAP),
        None,
        SIDECAR | PLUGIN,
        "The longest draft. It also sets the engine's width, up to 64.",
        shown_default="64; 24 with a fixed cost from 0.03",
    )
    freeze_weights = Setting(SWITCH, False, SIDECAR, "Stop training the policy's weights, which all sessions share.")
    profile = Setting(PATH, None, SIDECAR, "For `paper`: caps for each model and role, from `agspec profile`.")
    index = Setting(choice("sam", "suffix"), None, SIDECAR, "For `paper`: a suffix automaton or a suffix tree.", "sam")
    state = Setting(PATH, None, SIDECAR, "For `paper`: keeps what it learned.", "NAME.state.json, beside the socket")

    max_memory = Setting(
        SIZE,
        None,
        SIDECAR,
        "For the sidecar's process.",
        "16GiB, or half of the container's or machine's memory if less",
    )
    max_session_memory = Setting(SIZE, 1 << 30, SIDECAR, "For one session or group.")
    max_file_size = Setting(SIZE, endpoints.MAX_EVENT_CHARS, SIDECAR, "For one file or tool output, in characters.")
    max_sessions = Setting(whole_number(1), 20_000, SIDECAR, "Live at once.")
    idle_seconds = Setting(number(1), 3600.0, SIDECAR, "After this long without use, a session expires.")

    mode = Setting(
        choice("fast", "sync"),
        "fast",
        PLUGIN,
        "`sync` gives up asynchronous scheduling. Under plain `vllm serve` it needs `--no-async-scheduling`.",
    )
    step_timeout_ms = Setting(
        number(0.000001, 60_000), 10.0, PLUGIN, "How long a step waits for its drafts, for each 128 requests."
    )
    tool_call_format = Setting(
        choice("raw", "json"),
        "raw",
        PLUGIN,
        "With `json`, opened files are also indexed escaped, which saves a step or two at the start of each copy.",
    )
    edit_format = Setting(
        choice("text", "diff"), "text", PLUGIN, "With `diff`, they are also indexed as a diff's lines."
    )
    record = Setting(PATH, None, PLUGIN, "A folder in which the middleware logs conversations, for replay.")
    record_size = Setting(SIZE, 1 << 30, PLUGIN, "For that folder. The oldest logs go first.")
    self_check = Setting(
        SWITCH, True, PLUGIN, "Before serving, check and time drafts on this model and hardware.", shown_default="on"
    )
    governor = Setting(
        SWITCH, True, PLUGIN, "Hold drafts back now and then, to time the gain and stop a loss.", shown_default="on"
    )
    single_state = Setting(
        SWITCH, True, PLUGIN, "In GDN layers, keep one state for a request, not one a token.", shown_default="on"
    )
    step_down = Setting(
        choice(*STEPS_DOWN),
        None,
        PLUGIN,
        "Start as after a failed self-check: with fewer CUDA graphs, with short drafts too, or with no drafts.",
    )
    allow_unchecked = Setting(
        SWITCH, False, PLUGIN, "Draft also for layers that neither our tests nor the self-check have run."
    )
    allow_untested_vllm = Setting(
        SWITCH, False, PLUGIN, "Try a vLLM release that would be refused. Any may break AgSpec's hooks."
    )

    @property
    def memory_bytes(self) -> int:
        return self.max_memory or min(16 << 30, available_memory() // 2)

    @property
    def share_bytes(self) -> int:
        """Returns the memory for shared replies, which is zero if sessions are isolated."""
        if not self.share:
            return 0
        return self.share_memory or min(256 << 20, self.memory_bytes // 8)

    @property
    def engine_address(self) -> Path:
        return self.engine_socket or endpoints.engine_socket(self.socket)

    def model_server(self, url: str | None = None, api_key: str | None = None) -> endpoints.ModelServer | None:
        """Returns the model server, or None if there is no URL.

        Without `api_key`, the server gets a key only if that key was given together with the server's URL.
        """
        url = str(url or self.url)
        if not url:
            return None
        given = [(url, api_key), (self.url or url, self.api_key)]
        given += [(os.environ.get(name, ""), os.environ.get(key)) for name, key in URL_AND_KEY_VARIABLES]
        root = endpoints.ModelServer(url).root
        keys = (key for its_url, key in given if key and endpoints.ModelServer(its_url).root == root)
        return endpoints.ModelServer(url, next(keys, "").strip(), self.tls_ca)

    def client_address(self, tcp: str | None = None) -> Path | endpoints.Remote:
        tcp = tcp or self.tcp
        if not tcp:
            return self.socket
        token = read_text(self.token_file) if self.token_file else self.token
        return endpoints.Remote(tcp, token.strip(), self.tls_ca)
