"""`agspec serve` on real vLLM, with a stand-in model whose replies can be scripted on the V1 runner."""

import contextlib
import json
import os
import shutil
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

from agspec_cli.bench import stand_in
from agspec_cli.processes import stop
from agspec_core.text.tokenizer import load_tokenizer, tokenizer_file
from harness import BIN, ROOT, SMOL, eventually, free_port
from harness.engines import uses_v2_runner
from harness.sidecars import Stubs

# Only assistant turns get the end token, so the worker can count them.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% if m.role == 'assistant' %}<|im_end|>{% endif %}\n{% endfor %}<|im_start|>assistant\n"
)
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def tool_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def post(url, body, headers=None):
    """The response's bytes."""
    headers = {"Content-Type": "application/json"} | (headers or {})
    with LOOPBACK.open(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=120) as response:
        return response.read()


def _write_stand_in(folder):
    model = stand_in.write_model(folder, vocab_size=49152, max_position_embeddings=32768)
    shutil.copy(tokenizer_file(SMOL), model)
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (model / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return model


class Server:
    def __init__(self, folder, flags, variables, model=None):
        model = model or _write_stand_in(folder / "model")
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.sidecar = Stubs(folder)
        self.log = folder / "log"
        self._script = folder / "script.json"
        own_flags = f"""
            --agspec-socket {self.sidecar.socket} --host 127.0.0.1 --port {self.port} --served-model-name stand-in
            --load-format dummy --dtype float32 --kv-cache-memory-bytes {1 << 28}
            --enable-auto-tool-choice --tool-call-parser hermes
        """
        if uses_v2_runner():
            own_flags += "--max-num-seqs 4 --max-num-batched-tokens 512"  # The rig warms up at the limits, slowly.
        else:
            own_flags += "--enforce-eager --worker-cls harness.scripted_worker.ScriptedWorker"
        path = ":".join(filter(None, [os.environ.get("PYTHONPATH"), f"{ROOT}/tests:{ROOT}/benchmarks"]))
        ours = {"PYTHONPATH": path, "AGSPEC_TEST_SCRIPT": str(self._script)}
        ours["AGSPEC_SOCKET"] = str(folder / "the flag wins.sock")
        environment = os.environ | ours | {"AGSPEC_STEP_TIMEOUT_MS": "2000"} | variables
        with self.log.open("wb") as log:
            command = [BIN / "agspec", "serve", model, *own_flags.split(), *map(str, flags)]
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text()[-5000:]
        with contextlib.suppress(urllib.error.URLError, ConnectionError):
            return LOOPBACK.open(f"{self.url}/health", timeout=10).status == 200

    def script(self, replies):
        """A request gets the reply whose number is that of the assistant's turns in its prompt."""
        tokenizer = load_tokenizer(SMOL)
        tokens = [tokenizer.encode(f"{reply}<|im_end|>").tolist() for reply in replies]
        self._script.write_text(json.dumps({"replies": tokens, "end_token": tokenizer.end_token}))

    def post(self, route, body, headers=None):
        return post(self.url + route, {"model": "stand-in", "temperature": 0} | body, headers)


def serving_tiny(folder, arguments, *flags, **variables):
    """`arguments` are from `tiny_models`."""
    Path(arguments["model"], "chat_template.jinja").write_text(CHAT_TEMPLATE)
    own = ["--load-format", "random", "--worker-extension-cls", arguments["worker_extension_cls"]]
    own += ["--max-model-len", "512", "--agspec-cost", "light"]
    return serving(folder, *own, *flags, model=arguments["model"], **variables)


@contextlib.contextmanager
def serving(folder, *flags, wait=True, model=None, **variables):
    folder.mkdir(exist_ok=True)
    server = Server(folder, flags, variables, model)
    try:
        if wait:
            eventually(server.is_ready, timeout_s=900)
        yield server
    finally:
        stop(server.process, grace_s=60)
