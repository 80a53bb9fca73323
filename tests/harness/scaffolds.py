"""What the tests of real scaffolds share."""

import os
import subprocess
from pathlib import Path

from agspec_proto.tags import session_id
from agspec_proto.v1 import engine_pb2
from harness import BIN, SOURCE

# Too long for any viewer, with SOURCE in the part that they all leave out.
FILLER = "".join(f"LIMIT_{number} = {number * 7919}  # Not of any interest.\n" for number in range(500))
BIG_FILE = f"{FILLER}{SOURCE}{FILLER.replace('LIMIT', 'BOUND')}"
EDITED = SOURCE.replace("colon", "colon after its name")
START, _, REST = SOURCE.partition(" ValueError")
QUIET = {
    "NO_PROXY": "127.0.0.1",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "OPENHANDS_SUPPRESS_BANNER": "1",
    "AIDER_ANALYTICS": "false",
    "MSWEA_CONFIGURED": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",
}


def environment_of(scaffold):
    folder = Path(os.environ.get("AGSPEC_TEST_BUILD", "missing"), scaffold)
    assert folder.is_dir(), "run this through `make test-scaffolds`, which installs the scaffolds"
    return folder


def run(command, folder, socket, *, wrapped=True, **variables):
    home = folder / "home"
    home.mkdir(exist_ok=True)
    environment = os.environ | QUIET | {"AGSPEC_SOCKET": str(socket), "HOME": str(home)} | variables
    command = [BIN / "agspec", "wrap", "--", *command] if wrapped else command
    result = subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "hook" not in "".join(line for line in result.stderr.splitlines() if "AgSpec" in line)
    return result


def check_tags(heard, roles):
    """Returns the secrets, in order of first use."""
    assert [request.role for request in heard] == roles
    assert all(request.headers["x-session-id"] == session_id(request.secret) for request in heard)
    return list(dict.fromkeys(request.secret for request in heard))


def check_draft(request, form=engine_pb2.FORM_RAW, rest=f" ValueError{REST}"):
    assert (request.draft.corpus, request.draft.form) == (engine_pb2.CORPUS_WORKSPACE, form)
    assert len(request.draft.tokens) >= 3
    assert rest.startswith(request.draft.text)
