"""Keeping secret links out of the log, and Twisted's own failures in it."""

import logging
import re
from typing import Any

from twisted.logger import LogLevel, STDLibLogObserver, globalLogBeginner

SECRET_IN_PATH = re.compile(r"(/login/link/|/invitations/)[^\s/?'\"]+")


class RedactingFormatter(logging.Formatter):
    """Works on the finished text, since a path can also hide in an argument or a traceback."""

    def __init__(self, inner: logging.Formatter | None) -> None:
        super().__init__()
        self._inner = inner or logging.Formatter()

    def format(self, record: logging.LogRecord) -> str:
        return SECRET_IN_PATH.sub(r"\1[hidden]", self._inner.format(record))


def configure_logging() -> None:
    logging.basicConfig()
    for handler in logging.getLogger().handlers:
        handler.setFormatter(RedactingFormatter(handler.formatter))
    observers: list[Any] = [_log_twisted_error]
    globalLogBeginner.beginLoggingTo(observers, redirectStandardIO=False, discardBuffer=True)


def _log_twisted_error(event: dict[str, Any]) -> None:
    # Below this level, every dropped connection would write a line.
    if event["log_level"] >= LogLevel.error:
        STDLibLogObserver("twisted")(event)
