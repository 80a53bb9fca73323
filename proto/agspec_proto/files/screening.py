"""Which files must not be indexed."""

import re
from pathlib import PurePosixPath

_SECRET_NAME = re.compile(
    r"\.env(\.(?!example$|sample$|template$).+)?|.*\.(env|pem|key|p12|pfx|jks|keystore|ppk|tfvars)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|\.(envrc|netrc|npmrc|pypirc|pgpass|git-credentials|htpasswd)"
    r"|(credentials|secrets?)(\.(json|ya?ml|toml))?",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----\s+[\w+/:-]{9}")


def reason_to_skip(path: str, text: str) -> str | None:
    if _SECRET_NAME.fullmatch(PurePosixPath(path.replace("\\", "/")).name) or _PRIVATE_KEY.search(text):
        return "secret"
    return "binary" if "\0" in text else None
