"""How a model request names its session."""

import hashlib

SECRET_KEY = "agspec_secret"
ROLE_KEY = "agspec_role"


def is_secret(secret: str) -> bool:
    return 16 <= len(secret) <= 256


def session_id(secret: str) -> str:
    """A name for the session that is safe to log and to route by."""
    return hashlib.sha256(secret.encode()).hexdigest()[:32]
