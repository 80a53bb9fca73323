"""Keeps across restarts the replies that all sessions draft from with --share, and the draft policy's learned weights.

The file holds text, so it is owner-only. It is a ZIP archive. `info.json` has the format, its version, the tokenizer's
fingerprint, each reply's length and the hash of its `cache_salt` (under `reply_walls`), and the weights by feature.
`tokens` has the replies, the oldest first, as little-endian 32-bit words. Version 1 has no hashes of salts.
"""

import json
import time
import zipfile
from array import array
from pathlib import Path

import structlog

from agspec_core import _native
from agspec_core.policies import adaptive
from agspec_proto.files.json_data import field
from agspec_proto.files.storage import check_version, prepare, replacing
from agspec_proto.files.text import FileError

VERSION = 2
_FORMAT = "agspec-share"
_PERIOD_S = 60.0

log = structlog.get_logger()


class ShareFile:
    """Trouble with the file costs only what was learned, so the trouble is logged and the file is left as it is.

    The constructor raises FileError if no file could ever be saved at `path`.
    """

    def __init__(self, path: Path, policy: _native.AdaptivePolicy, max_bytes: int, *, frozen: bool) -> None:
        self._path = path
        self._may_save = True
        self._policy = policy
        self._max_bytes = max_bytes
        self._fingerprint = ""
        self._frozen = frozen
        self._weights: dict[str, float] = {}  # A frozen policy does not learn, so these are saved again as loaded.
        prepare(path)
        try:
            if path.exists():
                self._load(path)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile) as error:
            self._leave_alone(
                str(error) if isinstance(error, FileError) else f"{path}: damaged, or no share file: {error}"
            )
        self._saved_replies = policy.shared_size().replies_ever
        self._saved_at = time.monotonic()

    def use_tokenizer(self, fingerprint: str) -> None:
        if self._fingerprint not in ("", fingerprint):
            self._leave_alone(f"{self._path} holds another tokenizer's replies")
        self._fingerprint = fingerprint

    def save_if_due(self) -> None:
        if (
            time.monotonic() > self._saved_at + _PERIOD_S
            and self._policy.shared_size().replies_ever != self._saved_replies
        ):
            self.save()

    def save(self) -> None:
        if not self._may_save:
            return
        replies = self._policy.shared_replies()
        self._saved_replies = self._policy.shared_size().replies_ever
        self._saved_at = time.monotonic()
        keeps_weights = self._frozen and bool(self._weights)
        info = {
            "format": _FORMAT,
            "version": VERSION,
            "tokenizer_fingerprint": self._fingerprint,
            "reply_lens": [len(reply) // 4 for reply, _ in replies],
            "reply_walls": [salt_hash for _, salt_hash in replies],
            "weights": self._weights if keeps_weights else adaptive.named_weights(self._policy.weights()),
        }
        try:
            with replacing(self._path, mode=0o600) as file, zipfile.ZipFile(file, "w") as archive:
                archive.writestr("info.json", json.dumps(info))
                archive.writestr("tokens", b"".join(reply for reply, _ in replies))
        except FileError as error:
            log.error("share_file_not_saved", reason=str(error))

    def _load(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise FileError(path, "not an AgSpec share file")
            info = json.loads(archive.read("info.json"))
            if field(info, "format", str) != _FORMAT:
                raise FileError(path, "not an AgSpec share file")
            check_version(path, "share", info.get("version"), VERSION)
            if info["version"] == 1:
                info["reply_walls"] = [0] * len(field(info, "reply_lens", list))
            tokens = array("I", archive.read("tokens"))
        self._fingerprint = field(info, "tokenizer_fingerprint", str)
        start = 0
        for length, salt_hash in zip(field(info, "reply_lens", list), field(info, "reply_walls", list), strict=True):
            self._policy.add_shared(tokens[start : start + length], salt_hash=salt_hash)
            start += length
        saved = field(info, "weights", dict)
        self._weights = saved
        if not self._frozen:
            self._policy.set_weights(adaptive.weights_from(path, adaptive.migrated(saved)))
        log.info("share_file_loaded", replies=len(info["reply_lens"]), tokens=len(tokens))

    def _leave_alone(self, reason: str) -> None:
        log.error("share_file_not_used", reason=reason, advice="it stays as it is; move it away to save again")
        self._may_save = False
        self._policy.share(self._max_bytes)  # Sharing starts afresh, without any replies that were loaded.
