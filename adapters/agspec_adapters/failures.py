"""Where the client and the plugin put the errors that they must not raise."""

import logging
from collections import Counter
from typing import NamedTuple

from agspec_proto.files.text import FileError
from agspec_proto.settings.sources import SettingError


class Failures:
    """Counts failures by reason, and logs the first of each."""

    def __init__(self, logger: logging.Logger) -> None:
        self.counts: Counter[str] = Counter()
        self._logger = logger

    def add(self, reason: str, cause: BaseException | str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] == 1:
            self._logger.warning("AgSpec: %s (%s). This costs speed only.", reason, describe(cause))

    def guarded(self, reason: str) -> "_Guard":
        return _Guard(self, reason)


class _Guard(NamedTuple):
    """An engine enters several at each step, and a generator takes longer to make."""

    failures: Failures
    reason: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.failures.add(self.reason, error)
        return isinstance(error, Exception)


def describe(cause: BaseException | str) -> str:
    if callable(details := getattr(cause, "details", None)):  # An error of grpcio, which an agent must not load.
        return str(details())
    # Other messages may quote the text that was being handled.
    return str(cause) if isinstance(cause, str | OSError | SettingError | FileError) else type(cause).__name__
