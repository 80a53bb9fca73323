import base64
import json
import random

import pytest

from agspec_proto.files.screening import reason_to_skip, shows_secret

HEADER = "-----BEGIN PRIVATE" + " KEY-----"
LINES = [HEADER, *base64.encodebytes(random.Random(0).randbytes(200)).decode().splitlines()]
KEY = "\n".join(LINES)
SPELLINGS = {
    "plain": KEY,
    "JSON": json.dumps({"private_key": KEY}),
    "JSON twice, with CRLF": json.dumps(json.dumps(KEY.replace("\n", "\r\n"))),
    "joined strings": " +\n".join(f'    "{line}\\n"' for line in LINES),
    "a list of bytes": repr([line.encode() for line in LINES]),
    "numbered": "".join(f"{number:6}\t{line}\n" for number, line in enumerate(LINES)),
    "XML": KEY.replace("\n", "&#10;"),
    "one line": KEY.replace("\n", ""),
}


@pytest.mark.parametrize(
    ("path", "text", "reason"),
    [
        *((path, "x", "secret") for path in (".env", "a/.env.local", "prod.env", "C:\\k\\id_rsa", "tls.KEY", ".netrc")),
        *((path, "x", "secret") for path in ("kubeconfig", "infra/terraform.tfstate")),
        ("notes.txt", "-----BEGIN OPENSSH PRIVATE KEY-----\nb3BlbnNzaC1rZXk", "secret"),
        ("a.bin", "a\0b", "binary"),
        *((path, "x", None) for path in (".env.example", "environment.py", "id_rsa.pub", "secrets.py", "keys.go")),
        ("pem.py", f'HEAD = "{HEADER}"\nTAIL = HEAD.replace("BEGIN", "END")', None),
    ],
)
def test_secret_and_binary_files_are_told_from_source(path, text, reason):
    assert reason_to_skip(path, text) == reason


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_private_key_is_recognised_in_any_spelling(spelling):
    text = SPELLINGS[spelling]
    assert reason_to_skip("a.txt", text) == "secret"
    assert shows_secret("", text)
    assert shows_secret(f"cat > a.txt <<E\n{text}\nE", "")


@pytest.mark.parametrize(
    ("command", "output", "is_secret"),
    [
        ("cat .env", "A=1", True),
        ("cd app; nl -ba 'config/prod.env' | head", "A=1", True),
        ("cat .env* *.pem", "A=1", True),
        ("git show HEAD:.env", "A=1", True),
        ("python -c \"print(open('.netrc').read())\"", "A=1", True),
        ("grep -rn A .", "./a.py:1:A = 1\n./.env:1:A=1", True),
        ("git diff", "diff\n--- a/.env\n+++ b/.env\n", True),
        ("head *", "==> a.py <==\nA = 1\n==> tls.key <==\nA", True),
        ("", "The result of `cat -n` on /app/.env:\n     1\tA=1", True),
        ("cat .env.example a.py", "import secrets\nkey = self.key\n", False),
        ("ls -a", ".\n..\n.env\n", False),
    ],
)
def test_an_output_that_shows_a_secret_file_is_told(command, output, is_secret):
    assert shows_secret(command, output) == is_secret
