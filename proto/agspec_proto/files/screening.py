"""Decides which files and outputs must not be indexed, or leave the agent's machine."""

import re

_SECRET_NAME = re.compile(
    r"\.env(\.(?!example$|sample$|template$).+)?|.*\.(env|pem|key|p12|pfx|jks|keystore|ppk|tfvars|tfstate(\.backup)?)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|\.(envrc|netrc|npmrc|pypirc|pgpass|git-credentials|htpasswd)"
    r"|(credentials|secrets?)(\.(json|ya?ml|toml))?|kubeconfig",
    re.IGNORECASE,
)
# Escapes, quotes or line numbers may stand between a key's header and its Base64. Code that only names the header
# has no run of Base64 after the header.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s+[\w+/:-]{9}|.{0,300}?[A-Za-z0-9+/]{32})", re.DOTALL
)
_WORD = re.compile(r"""[^\s'"`;|&<>()\[\]{}=:,*?]+""")
# An output names its file in a viewer's first line, in the header of a diff or of `head`, or before grep's colon.
_FILE_LABEL = re.compile(r"\A.*/.*|^(?:\+\+\+|---|==>) .*|^[^\s:]+(?=:)", re.MULTILINE)


def reason_to_skip(path: str, text: str) -> str | None:
    if _is_secret_path(path) or _PRIVATE_KEY.search(text):
        return "secret"
    return "binary" if "\0" in text else None


def shows_secret(command: str, output: str) -> bool:
    """Returns whether the command or its output names a secret file, or holds a private key."""
    naming = "\n".join([command, *_FILE_LABEL.findall(output)])
    has_key = _PRIVATE_KEY.search(command) or _PRIVATE_KEY.search(output)
    return bool(has_key) or any(map(_is_secret_path, set(_WORD.findall(naming))))


def _is_secret_path(path: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(path.replace("\\", "/").rpartition("/")[2]))
