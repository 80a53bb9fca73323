"""Counts the errors that the client and the plugin must not raise."""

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
        """Returns a context manager that swallows any Exception, and counts it under `reason`."""
        return _Guard(self, reason)


class _Guard(NamedTuple):
    """This is a class because an engine enters several guards at each step, and a generator takes longer to make."""

    failures: Failures
    reason: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.failures.add(self.reason, error)
        return isinstance(error, Exception)


def describe(cause: BaseException | str) -> str:
    """Returns a description of `cause` that is safe to log."""
    # grpcio's errors are recognised by this method, since an agent must not load grpcio.
    details = getattr(cause, "details", None)
    if callable(details):
        return str(details())
    if isinstance(cause, str | OSError | SettingError | FileError):
        return str(cause)
    return type(cause).__name__  # Other errors' messages may quote the text that was being handled.
